"""Prints a Markdown table for each part. It needs some 45 GB in the temporary folder, or 12 GB without `scale`."""

import argparse
import asyncio
import os
import shutil
import statistics
import tempfile
from collections import defaultdict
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
MODEL, SINGLE, TINY = "bench/llama", "bench/single", "bench/tiny"
# Megabytes a second, chosen so that each link alone takes about as long as the other: the hardest case to overlap.
DOWN, UP = 100, 60
# Megabytes a second for each connection: so low that the connections are the limit even on two cores.
CAP = 20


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

    shared = Link(UP * 1e6)
    with throttled(urlsplit(bench.store.access.endpoint).port, lambda: shared) as endpoint:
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


async def one_file(bench, hub, folder, rounds):
    parameters = await asyncio.to_thread(model.generate, folder / "single", 0.5, shards=1)
    await asyncio.to_thread(hub.add, SINGLE, folder / "single")
    os.sync()
    hub.connection_rate = CAP * 1e6
    runs = {"The download alone, on one connection": [await bench.peer("download", SINGLE)]}
    with throttled(urlsplit(bench.store.access.endpoint).port, lambda: Link(CAP * 1e6)) as endpoint:
        async with bench.uploader(TINY, s3_endpoint=endpoint):
            for mode in ("fp8", "none"):
                runs[f"Modelyard, `{mode}`"] = [await bench.ours(SINGLE, quantization_mode=mode) for _ in range(rounds)]
    hub.connection_rate = None
    table(f"One file of {2 * parameters / 1e9:.2f} GB, at {CAP} MB/s a connection", runs, next(iter(runs)))


async def against(bench, hub, folder, rounds, checkout):
    """On loopback without limits, beside the uploader of another checkout. The two take turns."""
    repos, sides = {"Five shards": "bench/five", "One file": "bench/one"}, {"That checkout": checkout, "This one": None}
    for repo, shards in zip(repos.values(), (5, 1), strict=True):
        await asyncio.to_thread(model.generate, folder / f"in-{shards}", 0.5, shards)
        await asyncio.to_thread(hub.add, repo, folder / f"in-{shards}")
    os.sync()
    runs, hashes = {title: {side: [] for side in sides} for title in repos}, defaultdict(list)

    async def note(uploaded):
        for file in bench.store.manifest(uploaded.artifact).files:
            hashes[uploaded.artifact.address, file.name].append(file.sha256)

    for side, code in [*sides.items()] * rounds:
        async with bench.uploader(TINY, code):
            for title, repo in repos.items():
                runs[title][side].append(await bench.ours(repo, then=note))
    for title in repos:
        table(title, runs[title], "That checkout")
    differing = {name for (_, name), own in hashes.items() if own != own[:1] * len(sides) * rounds}
    print(f"\nOf {len(hashes)} stored files, these are not the same in every run: {sorted(differing) or 'none'}")


PARTS = {part.__name__: part for part in (peers, schemes, links, one_file, scale)}


async def main(parts, rounds, checkout):
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    # s5cmd has no setting of its own; it borrows MinIO's, which is unset for the look-up.
    s5cmd = await asyncio.to_thread(programs.obtain, S5CMD, Settings(minio=None), print)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name in ("nats", "minio"):
            (folder / name).mkdir()
        with nats_server(folder / "nats") as nats, minio_server(folder / "minio") as minio, FakeHub() as hub:
            if set(parts) - {"one_file"}:
                parameters = model.generate(folder / "model")
                hub.add(MODEL, folder / "model")
                print(f"{parameters / 1e9:.2f} B parameters, {2 * parameters / 1e9:.2f} GB, on {cores()} cores")
            hub.add(TINY, tiny_llama(folder / "tiny"))
            os.sync()
            settings = Settings(home=folder / "home", **nats.settings, **minio.settings)
            async with connect(settings) as broker:
                variables = nats.variables | minio.variables | {"HF_ENDPOINT": hub.url}
                bench = Bench(folder, settings, broker, s5cmd, variables)
                for part in parts:
                    await PARTS[part](bench, hub, folder, rounds)
                if checkout:
                    await against(bench, hub, folder, rounds, checkout)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.upload", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side that is repeated; default 3")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="only compare with the code in this folder")
    arguments = parser.parse_args()
    checkout = arguments.against and arguments.against.resolve(strict=True)
    asyncio.run(main([] if checkout else arguments.only, arguments.rounds, checkout))
