"""The built-in engine beside vLLM's CPU build, on SmolLM2-135M as it is published: 8 candidates of 64 tokens.

infra/install-test-vllm.sh .venv-vllm
python -m benchmarks.engines .venv-vllm/bin/python
"""

import asyncio
import random
import shlex
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp
from huggingface_hub import snapshot_download

from modelyard.domain.engines.sizing import GIB
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.engine_client import EngineClient
from modelyard.runtimes.commands import VLLM_MODULE
from modelyard_uploader.machine import cores
from tests.engine.running import NAME, Engine, engine_spec

CASES = {"512 tokens in": (512, 1), "1,024 tokens in": (1024, 1), "Four of 512 at once": (512, 4)}
ROUNDS = 3
PARAMS = GenerationParams(stopping_words=[])
RANDOM = random.Random(0)


async def seconds(url, tokens, at_once):
    """With new prompts each time, which no prefix cache has."""
    async with aiohttp.ClientSession() as session:
        engine, started = EngineClient(session, url, NAME), time.perf_counter()
        prompts = [RANDOM.choices(range(100, 20_000), k=tokens) for _ in range(at_once)]
        answers = await asyncio.gather(*(engine.complete(one, PARAMS, timeout=600, ignore_eos=True) for one in prompts))
        assert {len(one.token_logprobs) for answer in answers for one in answer} == {64}
        return time.perf_counter() - started


def measure(name, command, folder, log):
    spec = engine_spec(engine="vllm" if command else "builtin", context_length=1088, kv_cache=GIB)
    started = time.perf_counter()
    with Engine(spec, folder, log, command, environment={"OMP_NUM_THREADS": str(cores())}) as engine:
        engine.ready()
        print(f"{name} started in {time.perf_counter() - started:.0f} s", flush=True)
        asyncio.run(seconds(engine.url, 64, 1))
        return [median(asyncio.run(seconds(engine.url, *case)) for _ in range(ROUNDS)) for case in CASES.values()]


def main(python, log):
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    vllm = ["env", "TORCHDYNAMO_DISABLE=1", python, "-m", VLLM_MODULE, "--enforce-eager"]
    vllm += ["--distributed-executor-backend", "uni", "--dtype"]
    sides = {"Built-in": None} | {f"vLLM, {dtype}": shlex.join([*vllm, dtype]) for dtype in ("float32", "bfloat16")}
    times = [measure(name, command, folder, log) for name, command in sides.items()]
    print(f"\n| Seconds | {' | '.join(sides)} | Ratio to the quicker |\n|---|---|---|---|---|")
    for case, (ours, *theirs) in zip(CASES, zip(*times, strict=True), strict=True):
        print(f"| {case} | {' | '.join(f'{one:.1f}' for one in (ours, *theirs))} | {ours / min(theirs):.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(str(Path(sys.argv[1]).absolute()), Path(temporary, "engine.log"))
