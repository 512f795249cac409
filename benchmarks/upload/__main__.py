"""Prints a Markdown table for each part. It needs some 45 GB in the temporary folder, or 12 GB without `scale`."""

import argparse
import asyncio
import os
import shutil
import statistics
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.upload import model
from benchmarks.upload.bench import Bench, Run
from benchmarks.upload.gauges import throttled
from modelyard.broker.connection import connect
from modelyard.domain.submissions import events as ev
from modelyard.settings import Settings
from modelyard_cli.stack import programs
from modelyard_uploader.machine import cores
from tests.support.hub import FakeHub, Link
from tests.support.models import edit_json, tiny_llama
from tests.support.servers import minio_server, nats_server

S5CMD = programs.Program("s5cmd", "minio", "s5cmd", None, "s5cmd", "version")
MODEL, TINY = "bench/llama", "bench/tiny"
# Megabytes a second, chosen so that each link alone takes about as long as the other: the hardest case to overlap.
DOWN, UP = 100, 60


def table(title, runs, baseline):
    print(f"\n| {title} | Seconds (range) | Ratio | Memory, GB | Disk, GB |\n|---|---|---|---|---|")
    unit = median(runs[baseline]).seconds
    for name, own in runs.items():
        run, seconds = median(own), [run.seconds for run in own]
        time = f"{run.seconds:.2f} ({min(seconds):.2f}-{max(seconds):.2f})" if len(own) > 1 else f"{run.seconds:.2f}"
        memory = f"{run.memory / 1e9:.2f}" if run.memory else "too short to sample"
        print(f"| {name} | {time} | {run.seconds / unit:.2f} | {memory} | {run.disk / 1e9:.1f} |", flush=True)


def median(runs):
    """The median time, and the highest peaks."""
    seconds, memory, disk = zip(*runs, strict=True)
    return Run(statistics.median(seconds), max(memory), max(disk))


async def peers(bench, hub, folder, rounds):
    runs = {name: [] for name in ("Usual script", "Copying alone", "Modelyard", "Resubmit", "Refusal")}
    doomed = shutil.copytree(folder / "model", folder / "doomed", copy_function=os.symlink)
    shutil.copy(doomed / "config.json", doomed / "own.json")
    (doomed / "own.json").replace(doomed / "config.json")
    edit_json(doomed / "config.json", intermediate_size=4096)
    hub.add("bench/doomed", doomed)

    async def resubmit(_):
        run, uploaded = await bench.submit(MODEL)
        assert uploaded.reused
        runs["Resubmit"].append(run)

    async with bench.uploader(TINY):
        for _ in range(rounds):
            runs["Usual script"].append(await bench.peer("usual", MODEL))
            runs["Copying alone"].append(await bench.peer("copy", MODEL))
            runs["Modelyard"].append(await bench.ours(MODEL, then=resubmit))
            hub.requests.clear()
            run, failed = await bench.submit("bench/doomed")
            assert isinstance(failed, ev.Failed)
            runs["Refusal"].append(run)
    table("To fp8", runs, "Usual script")
    print(f"\nThe refusal ({failed.code}) read {hub.weight_bytes:,} bytes of the weight files.")


async def schemes(bench, hub, folder, rounds):
    async with bench.uploader(TINY):
        modes = ("none", "fp8", "fp8_block", "w8a8", "w4a16")
        runs = {f"`{mode}`": [await bench.ours(MODEL, quantization_mode=mode)] for mode in modes}
    async with bench.uploader(TINY, fast_fp8=False):
        runs["`fp8`, fast path off"] = [await bench.ours(MODEL)]
    table("Scheme", runs, "`fp8`")


async def links(bench, hub, folder, rounds):
    stored = folder / "stored"
    stored.mkdir()

    async def keep(uploaded):
        hub.link.rate = None
        for file in bench.store.manifest(uploaded.artifact).files:
            await asyncio.to_thread(bench.store.download, uploaded.artifact, file, stored / file.name, lambda _: None)

    with throttled(urlsplit(bench.store.access.endpoint).port, Link(UP * 1e6)) as endpoint:
        hub.link.rate = DOWN * 1e6
        runs = {f"Download alone, at {DOWN} MB/s": [await bench.peer("download", MODEL)]}
        async with bench.uploader(TINY, s3_endpoint=endpoint):
            ours = await bench.ours(MODEL, then=keep)
        runs[f"Upload alone, at {UP} MB/s"] = [await bench.peer("upload", MODEL, endpoint, source=stored)]
    shutil.rmtree(stored)
    table("Both links throttled", runs | {"Modelyard": [ours]}, max(runs, key=runs.get))


async def scale(bench, hub, folder, rounds):
    parameters = await asyncio.to_thread(model.generate, folder / "deep", 10)
    await asyncio.to_thread(hub.add, "bench/deep", folder / "deep")
    os.sync()
    async with bench.uploader(TINY):
        runs = {"5 shards": [await bench.ours(MODEL) for _ in range(rounds)]}
        runs[f"50 shards, {parameters / 1e9:.1f} B parameters"] = [await bench.ours("bench/deep")]
    table("Ten times the shards", runs, "5 shards")


PARTS = {part.__name__: part for part in (peers, schemes, links, scale)}


async def main(parts, rounds):
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    # s5cmd has no setting of its own; it borrows MinIO's, which is unset for the look-up.
    s5cmd = await asyncio.to_thread(programs.obtain, S5CMD, Settings(minio=None), print)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name in ("nats", "minio"):
            (folder / name).mkdir()
        with nats_server(folder / "nats") as nats, minio_server(folder / "minio") as minio, FakeHub() as hub:
            parameters = model.generate(folder / "model")
            hub.add(MODEL, folder / "model")
            hub.add(TINY, tiny_llama(folder / "tiny"))
            os.sync()
            print(f"{parameters / 1e9:.2f} B parameters, {2 * parameters / 1e9:.2f} GB, on {cores()} cores")
            settings = Settings(home=folder / "home", **nats.settings, **minio.settings)
            async with connect(settings) as broker:
                variables = nats.variables | minio.variables | {"HF_ENDPOINT": hub.url}
                bench = Bench(folder, settings, broker, s5cmd, variables)
                for part in parts:
                    await PARTS[part](bench, hub, folder, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.upload", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side that is repeated; default 3")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.only, arguments.rounds))
