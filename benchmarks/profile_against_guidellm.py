"""One level of the profile beside guidellm's, on real vLLM.

Each loads an engine of its own, of one thread, at the same time: whatever else the machine does then slows both alike.
They swap engines between rounds.

python -m venv .venv-guidellm && .venv-guidellm/bin/pip install guidellm==0.8.1
MODELYARD_TEST_VLLM=.venv-vllm/bin/python python -m benchmarks.profile_against_guidellm .venv-guidellm/bin/guidellm
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean

import aiohttp
from huggingface_hub import snapshot_download

from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.engine_client import EngineClient
from modelyard.inference.vocabulary import Vocabulary
from modelyard_checker.profiling.load import ClosedLoop
from modelyard_checker.profiling.requests import Requests
from modelyard_checker.profiling.search import Budget
from tests.engine.running import NAME, Engine, engine_spec
from tests.support.samples import uploaded
from tests.support.vllm import vllm_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMS = GenerationParams(max_input_tokens=128, max_output_tokens=16, best_of=1)
CONCURRENCY, TIMED, ROUNDS = 4, 24, 2


async def ours(url: str, folder: Path, until: asyncio.Future) -> list[tuple[float, float]]:
    """When each timed request ended, and its latency."""
    found = []

    def choose(timings, current, left):
        found.extend((time.time(), seconds) for seconds in timings.get(CONCURRENCY, [])[len(found) :])
        return None if until.done() else CONCURRENCY

    requests = Requests(uploaded(generation_params=PARAMS), Vocabulary((folder / "tokenizer.json").read_text()))
    async with aiohttp.ClientSession() as session:
        send = partial(requests.send, EngineClient(session, url, NAME), 600)
        await ClosedLoop(Budget(3600, 10**6, CONCURRENCY)).run(send, choose)
    return found


def theirs(guidellm: str, url: str, folder: Path, report: Path, seed: int) -> list[tuple[float, float]]:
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
    return [(request["request_end_time"], request["request_latency"]) for request in done[CONCURRENCY:-CONCURRENCY]]


async def side_by_side(guidellm: str, urls: list[str], folder: Path, report: Path, seed: int) -> tuple[float, float]:
    """Both means, of the requests that ended in the same span of time."""
    running = asyncio.ensure_future(asyncio.to_thread(theirs, guidellm, urls[1], folder, report, seed))
    mine, peer = await ours(urls[0], folder, running), await running
    first, last = min(peer)[0], max(peer)[0]
    return fmean(seconds for end, seconds in mine if first <= end <= last), fmean(seconds for _, seconds in peer)


def main(guidellm: str, scratch: Path) -> None:
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    means = []
    start = partial(Engine, engine_spec(engine="vllm"), folder, vllm_command=vllm_command())
    with start(scratch / "one.log") as one, start(scratch / "other.log") as other:
        urls = [one.ready().url, other.ready().url]
        for number in range(1, ROUNDS + 1):
            mine, peer = asyncio.run(side_by_side(guidellm, urls, folder, scratch / f"{number}.json", number))
            means.append((mine, peer))
            urls.reverse()
            print(f"round {number}: {mine:.3f} s, guidellm {peer:.3f} s; load {os.getloadavg()[0]:.1f}", flush=True)
    mine, peer = map(fmean, zip(*means, strict=True))
    print(f"mean latency at {CONCURRENCY} at once: {mine:.3f} s, guidellm {peer:.3f} s, {mine / peer - 1:+.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(temporary))
