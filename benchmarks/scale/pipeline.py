"""From `submitted` to `checked` through stages that do no work, each in a process, beside bare JetStream consumers."""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

from modelyard.broker.connection import connect
from modelyard.broker.streams import topology
from modelyard.settings import Settings
from tests.support import samples
from tests.support.servers import nats_server
from tests.support.waiting import eventually

WAIT = 0.25


@asynccontextmanager
async def pipeline(kind, stages, slots, seconds, last_event):
    """Yields a function that submits so many at once, and gives the seconds until the last is through."""
    with tempfile.TemporaryDirectory() as folder, nats_server(Path(folder)) as server:
        async with connect(Settings(**server.settings)) as broker:
            command, environment = (
                [sys.executable, "-m", "benchmarks.scale.workers", kind],
                os.environ | server.variables,
            )
            workers = [
                subprocess.Popen(
                    [*command, stage, str(slots), str(seconds)], env=environment, stderr=subprocess.DEVNULL
                )
                for stage in stages
            ]
            through, made = await broker.client.subscribe(f"modelyard.{last_event}.*"), 0

            async def are_waiting():
                consumers = await broker.js.consumers_info(topology.EVENTS)
                return sum(consumer.num_waiting for consumer in consumers) >= len(stages) * slots

            async def burst(count):
                nonlocal made
                started, names, made = time.perf_counter(), range(made, made + count), made + count
                await asyncio.gather(*(broker.events.append(f"m{name}", samples.submitted()) for name in names))
                seen = set()
                while len(seen) < count:
                    seen.add((await through.next_msg(120)).subject)
                return time.perf_counter() - started

            try:
                await eventually(are_waiting)
                await burst(2 * len(stages))
                yield burst
            finally:
                for worker in workers:
                    worker.kill()
                    worker.wait()


async def measure(kind):
    async with pipeline(kind, ("upload", "deploy", "check"), 4, 0, "checked") as burst:
        figures = [1000 * statistics.median([await burst(1) for _ in range(200)]), await burst(1000)]
    for count in (1, 4):
        async with pipeline(kind, ("upload",) * count, 1, WAIT, "uploaded") as burst:
            figures.append(40 * count / await burst(40 * count))
    return [*figures, figures[-1] / figures[-2]]


async def main():
    names = (
        "One, median ms",
        "A burst of 1,000, s",
        "One worker that waits, a second",
        "Four, a second",
        "Four to one",
    )
    for name, own, peer in zip(names, await measure("ours"), await measure("bare"), strict=True):
        print(f"{name:32} {own:8.2f}   bare {peer:8.2f}   ratio {own / peer:.2f}")


if __name__ == "__main__":
    asyncio.run(main())
