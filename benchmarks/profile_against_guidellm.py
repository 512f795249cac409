"""One level of the profile beside guidellm's, in turns, on one real vLLM.

python -m venv .venv-guidellm && .venv-guidellm/bin/pip install guidellm==0.8.1
MODELYARD_TEST_VLLM=.venv-vllm/bin/python python -m benchmarks.profile_against_guidellm .venv-guidellm/bin/guidellm
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

import aiohttp
from huggingface_hub import snapshot_download

from modelyard.domain.submission import GenerationParams
from modelyard.serving.engine_client import EngineClient
from modelyard.serving.vocabulary import Vocabulary
from modelyard_checker.profiling.load import ClosedLoop
from modelyard_checker.profiling.requests import Requests
from modelyard_checker.profiling.search import Budget
from tests.engine.running import NAME, Engine, engine_spec
from tests.support.samples import uploaded
from tests.support.vllm import vllm_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMS = GenerationParams(max_input_tokens=128, max_output_tokens=16, best_of=1)
CONCURRENCY, TIMED, ROUNDS = 4, 16, 3


async def ours(url: str, folder: Path) -> list[float]:
    def choose(timings, current, left):
        return CONCURRENCY if len(timings.get(CONCURRENCY, ())) < TIMED else None

    requests = Requests(uploaded(generation_params=PARAMS), Vocabulary((folder / "tokenizer.json").read_text()))
    load = ClosedLoop(Budget(600, 1000, CONCURRENCY))
    async with aiohttp.ClientSession() as session:
        await load.run(partial(requests.send, EngineClient(session, url, NAME), 600), choose)
    return load.timings[CONCURRENCY]


def theirs(guidellm: str, url: str, folder: Path, report: Path, seed: int) -> list[float]:
    """Without its first and last round of requests, during which the load rises and drains."""
    sampling = PARAMS.model_dump(include={"temperature", "top_k"}) | {"logprobs": 0}
    options = {
        "backend": {"kind": "openai_http", "target": url, "model": NAME, "request_format": "/v1/completions"}
        | {"stream": False, "extras": {"body": sampling}},
        "profile": {"kind": "concurrent", "streams": CONCURRENCY},
        "constraint": {"kind": "max_requests", "count": TIMED + 2 * CONCURRENCY},
        "tokenizer": {"kind": "huggingface_auto", "model": str(folder)},
        "data": {"kind": "synthetic_text", "prompt_tokens": PARAMS.max_input_tokens}
        | {"output_tokens": PARAMS.max_output_tokens},
        # Another seed each time, or vLLM's prefix cache would know the prompts.
        "seed": {"kind": "static", "value": 1000 * seed},
        "output": {"kind": "json", "path": str(report)},
    }
    flags = [word for name, value in options.items() for word in (f"--{name}", json.dumps(value))]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([guidellm, "run", "--disable-console", *flags], env=environment, check=True)
    done = json.loads(report.read_text())["benchmarks"][0]["requests"]["successful"]
    done.sort(key=lambda request: request["request_start_time"])
    assert {request["output_tokens"] for request in done} == {PARAMS.max_output_tokens}
    return [request["request_latency"] for request in done[CONCURRENCY:-CONCURRENCY]]


def main(guidellm: str, scratch: Path) -> None:
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    means = []
    # The engine computes on one thread, which leaves a core to whichever load generator is running.
    with Engine(engine_spec(engine="vllm"), folder, scratch / "vllm.log", vllm_command()) as engine:
        url = engine.ready().url
        for number in range(1, ROUNDS + 1):
            mine = fmean(asyncio.run(ours(url, folder)))
            peer = fmean(theirs(guidellm, url, folder, scratch / f"{number}.json", number))
            means.append((mine, peer))
            print(f"round {number}: {mine:.3f} s, guidellm {peer:.3f} s; load {os.getloadavg()[0]:.1f}", flush=True)
    mine, peer = map(fmean, zip(*means, strict=True))
    print(f"mean latency at {CONCURRENCY} at once: {mine:.3f} s, guidellm {peer:.3f} s, {mine / peer - 1:+.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(temporary))
