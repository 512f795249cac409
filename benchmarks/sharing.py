"""What sharing an engine saves, beside `dedicated` and `adapter_mode: merge` on the same stack.

python -m benchmarks.sharing [recipes] [adapters] [crowd]
"""

import asyncio
import random
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from statistics import median

import aiohttp
import psutil
from huggingface_hub import snapshot_download

from modelyard.domain.submissions.events import Adapter
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.engine_client import EngineClient
from tests.support.adapters import save_adapter
from tests.support.models import tiny_llama
from tests.support.stack import Shell

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNMEASURED = {"MODELYARD_PROFILE_SECONDS": "0", "MODELYARD_SCORE_SECONDS": "0", "MODELYARD_STRESS_REQUESTS": "1"}
SHORT = {"best_of": 1, "max_output_tokens": 8}
# The submissions of each repo: 38 of 14.
CROWD = (8, 6, 5, 4, 3, 2, 2, 2, 1, 1, 1, 1, 1, 1)


def deploy(shell, repo, **fields):
    """The record once it serves, and the seconds from its `submitted` event to its `deployed` event."""
    name = shell.client.submit({"model_repo": str(repo), "generation_params": SHORT} | fields)
    record = shell.until(name, stage="serving")
    times = {one["event"]: datetime.fromisoformat(one["timestamp"]) for one in record["events"]}
    return record, (times["deployed"] - times["submitted"]).total_seconds()


def remove(shell, record):
    shell.client.teardown(record["submission_id"])
    shell.until(record["submission_id"], status="torndown")


def engine_of(record):
    """Its process, and its URL."""
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if words[1:3] == ["-m", "modelyard_engine"] and record["engine_id"] in words:
            return process, f"http://127.0.0.1:{words[words.index('--port') + 1]}"
    raise LookupError(record["engine_id"])


def spread(seconds):
    return f"{median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def recipes(shell, _):
    first, seconds = deploy(shell, MODEL)
    further = [deploy(shell, MODEL, generation_params=SHORT | {"top_k": k}) for k in range(1, 6)]
    dedicated = []
    for _ in range(3):
        record, taken = deploy(shell, MODEL, dedicated=True)
        dedicated.append(taken)
        remove(shell, record)
    shared = [taken for _, taken in further]
    print(f"First recipe {seconds:.2f} s; dedicated {spread(dedicated)}; further recipe {spread(shared)}")
    print(f"  ratios {median(shared) / seconds:.3f} and {median(shared) / median(dedicated):.3f}")
    for record in (first, *(record for record, _ in further)):
        remove(shell, record)


async def tokens_per_second(url, models, best_of):
    params, chance = GenerationParams(best_of=best_of, max_output_tokens=32, stopping_words=[]), random.Random()
    async with aiohttp.ClientSession() as session:
        started = time.perf_counter()
        await asyncio.gather(
            *(
                EngineClient(session, url, model).complete(
                    chance.choices(range(100, 40_000), k=128), params, timeout=600, ignore_eos=True
                )
                for model in models
            )
        )
    return len(models) * best_of * 32 / (time.perf_counter() - started)


def adapters(shell, folder):
    base = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns=["*/*"])
    layers = ["q_proj", "k_proj", "v_proj", "o_proj"]
    files = [
        save_adapter(base, folder / f"adapter-{seed}", seed=seed, base_name=MODEL, r=8, target_modules=layers)
        for seed in range(35)
    ]
    print(f"Each adapter has {(files[0] / 'adapter_model.safetensors').stat().st_size / 1e6:.1f} MB")
    merged, alone = [], []
    for file in files[32:]:
        record, seconds = deploy(shell, file, adapter_mode="merge")
        process, url = engine_of(record)
        asyncio.run(tokens_per_second(url, [record["engine_id"]] * 8, 1))
        merged.append(seconds)
        alone.append(process.memory_info().rss)
        remove(shell, record)
    records, seconds = zip(*(deploy(shell, file) for file in files[:32]), strict=True)
    print(f"Merged {spread(merged)}; first attached {seconds[0]:.2f} s; further attached {spread(seconds[1:])}")
    print(f"  ratio {median(seconds[1:]) / median(merged):.3f}")

    [engine_id] = {record["engine_id"] for record in records}
    events = [{one["event"]: one["body"] for one in shell.client.events(one["submission_id"])} for one in records]
    names = [Adapter(**own["uploaded"]["adapter"]).name for own in events]
    process, url = engine_of(records[0])
    for start in range(0, 32, 8):
        asyncio.run(tokens_per_second(url, names[start : start + 8], 1))
    memory = process.memory_info().rss
    print(f"Resident memory: one merged model {median(alone) / 1e9:.2f} GB; 32 adapters {memory / 1e9:.2f} GB")
    print(f"  ratio {memory / median(alone):.2f}")
    for best_of in (1, 8):
        runs = [
            [asyncio.run(tokens_per_second(url, one, best_of)) for one in ([engine_id] * 8, names[:8])]
            for _ in range(3)
        ]
        plain, adapted = (median(column) for column in zip(*runs, strict=True))
        print(
            f"best_of {best_of}: base {plain:.0f} tokens/s; eight adapters {adapted:.0f}; ratio {adapted / plain:.2f}"
        )
    for record in records:
        remove(shell, record)


def crowd(shell, folder):
    """In the order in which a user would try them: the recipes of one repo, and then those of the next."""
    repos = [tiny_llama(folder / f"tiny-{seed}", seed=seed) for seed in range(len(CROWD))]
    for dedicated in (False, True):
        client, started = shell.client, time.perf_counter()
        names = [
            client.submit({"model_repo": str(repo), "dedicated": dedicated, "generation_params": {"top_k": k + 1}})
            for repo, count in zip(repos, CROWD, strict=True)
            for k in range(count)
        ]
        while any(record["stage"] != "serving" for record in client.records() if record["submission_id"] in names):
            assert not list(client.records(status="failed"))
            time.sleep(1)
        seconds, records = time.perf_counter() - started, [client.record(name) for name in names]
        spent = sum(record["engine_seconds"] for record in records)
        starts = sum(line["entry"].startswith("Deploying on") for record in records for line in record["logs"])
        engines, awake = (
            {one["engine_id"] for one in records},
            {one["engine_id"] for one in records if one["engine_state"] == "awake"},
        )
        print(
            f"dedicated={dedicated}: {len(names)} serving after {seconds:.0f} s; {len(engines)} engines, "
            f"{starts} starts, {len(awake)} awake; {spent:.0f} engine seconds"
        )
        for record in records:
            remove(shell, record)


def main(parts):
    # A tiny model reserves 0.75 GiB.
    room_for_four = {"MODELYARD_ENGINE_MEMORY": "3.5GiB", "MODELYARD_EVICT_AFTER": "0"}
    for part, variables in ((recipes, {}), (adapters, {}), (crowd, room_for_four)):
        if not parts or part.__name__ in parts:
            with (
                tempfile.TemporaryDirectory() as folder,
                Shell(Path(folder, "home"), **UNMEASURED | variables) as shell,
            ):
                shell.up()
                part(shell, Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
