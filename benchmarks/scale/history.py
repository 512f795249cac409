"""What a long history costs a gateway and a reaper. Its peer is the same installation with only the live submissions.

python -m benchmarks.scale.history [SIZE ...]
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp
import psutil
from nats.js.errors import NotFoundError

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.buckets.rows import Endpoints
from modelyard.broker.connection import connect
from modelyard.broker.projection import snapshot
from modelyard.broker.projection.database import SNAPSHOT_EVERY
from modelyard.broker.streams import topology
from modelyard.domain.arena.standings import Standing
from modelyard.domain.engines.ledger import Ledger, Reservation
from modelyard.domain.engines.sizing import Need
from modelyard.domain.submissions import events as ev
from modelyard.settings import Settings
from modelyard.system.ports import free_port
from tests.support import samples
from tests.support.buckets import Buckets
from tests.support.servers import minio_server, nats_server
from tests.support.waiting import eventually

LIVE, LOG_LINES, KEY = 20, 10, "benchmark"
_ENDING = (ev.TeardownRequested(), ev.TornDown())
PATHS = {
    "Status of a live one": "/models/m0",
    "Status of an ended one": "/models/m{middle}",
    "Page: submissions": "/",
    "Page: a search that finds nothing": "/?search=nothing",
    "Page: a submission": "/ui/models/m0",
    "Page: submit": "/ui/submit",
    "Page: leaderboard": "/ui/leaderboard",
    "Page: leaderboard by throughput": "/ui/leaderboard?sort=throughput",
    "Page: arena": "/ui/arena",
    "Page: system": "/ui/system",
}


async def grow(broker, old, new):
    """Each went all the way. One in ten has a rating, and one in ten still has its log."""

    async def add(number):
        name, asked = f"m{number}", samples.submitted(model_repo=f"owner/model-{number % 997}")
        measured = (ev.Profiled(throughput_3p7s=1 + number % 89), ev.Scored(family_friendly_score=0.9))
        for event in (asked, *samples.serving()[1:4], *measured, *(_ENDING if number >= LIVE else ())):
            await broker.events.append(name, event)
        if number < LIVE:
            await Buckets(broker).endpoints.put(name, Endpoints(urls=["http://127.0.0.1:1"]))
        for line in range(LOG_LINES if number % 10 == 0 else 0):
            await broker.js.publish(f"modelyard_logs.{name}", b'{"level": "INFO", "entry": "line %d"}' % line)

    for start in range(old, new, 200):
        await asyncio.gather(*map(add, range(start, min(start + 200, new))))
    for consumer in (consumer for consumer in topology.CONSUMERS if consumer.stream == topology.EVENTS):
        await consume(broker, consumer)
    room = {"need": Need(1, 1, 1), "replicas": 1, "since": 0, "devices": [["cpu"]]}
    await Buckets(broker).ledger.put(
        SINGLE_ROW, Ledger(reservations=[Reservation(engine_id=f"m{n}", **room) for n in range(LIVE)])
    )
    standings = {f"m{n}": Standing(500, 250, 9, 1200 - n * 400 / new, 30, 15) for n in range(0, new, 10)}
    await Buckets(broker).ratings.publish(standings, new, new)


async def consume(broker, consumer):
    """As its workers would have done at the time."""
    await topology.declare_consumer(broker.js, consumer, Settings().lease)
    messages = await broker.js.pull_subscribe_bind(consumer.durable, consumer.stream)
    while pending := (await messages.consumer_info()).num_pending:
        for message in await messages.fetch(min(pending, 2000), timeout=60):
            await message.ack()
    await messages.unsubscribe()


class Services:
    def __init__(self, environment, http):
        self._environment, self._http, self.running = environment, http, {}

    async def start(self, name, method, path):
        """The seconds until it has answered a request for which it needs the whole log."""
        self.stop(name)
        started, command = time.perf_counter(), [sys.executable, "-m", "modelyard_cli", "serve", name]
        self.running[name] = subprocess.Popen(command, env=self._environment, stderr=subprocess.DEVNULL)

        async def answers():
            with suppress(aiohttp.ClientConnectionError):
                async with self._http.request(method, path) as answer:
                    return answer.ok

        await eventually(answers, timeout=1800)
        return time.perf_counter() - started

    def stop(self, name):
        if process := self.running.pop(name, None):
            process.terminate()
            process.wait()

    async def milliseconds(self, method, path):
        times = []
        for _ in range(21):
            started = time.perf_counter()
            async with self._http.request(method, path, allow_redirects=False) as answer:
                assert (answer.status, bool(await answer.read())) == (200, True), path
            times.append(1000 * (time.perf_counter() - started))
        return statistics.median(times)


async def measure(broker, services, http, home, size):
    for file in home.glob("projections/*"):
        file.unlink()
    with suppress(NotFoundError):
        await broker.js.delete_object_store(snapshot.BUCKET)
    figures = {"Gateway's first start, no snapshot, s": await services.start("gateway", "GET", "/models/")}
    figures["Gateway's restart, s"] = await services.start("gateway", "GET", "/models/")
    (await http.post("/ui/sign-in", data={"key": KEY})).release()
    for name, path in PATHS.items():
        figures[f"{name}, ms"] = await services.milliseconds("GET", path.format(middle=size // 20 * 10))
    # The same log makes the same file.
    for file in home.glob("projections/gateway.*"):
        file.with_stem("reaper").write_bytes(file.read_bytes())
    await services.start("reaper", "POST", "/sweep")

    async def is_saved():
        is_short = (await broker.js.stream_info(topology.EVENTS)).state.last_seq < SNAPSHOT_EVERY
        return is_short or await snapshot.Snapshot(broker.js, home).position()

    await eventually(is_saved, timeout=600)
    figures["Sweep, ms"] = await services.milliseconds("POST", "/sweep")
    for name in list(services.running):
        figures[f"Memory of the {name}, MB"] = psutil.Process(services.running[name].pid).memory_info().rss / 1e6
        services.stop(name)
    for file in home.glob("projections/gateway.*"):
        file.unlink()
    figures["Gateway's first start, s"] = await services.start("gateway", "GET", "/models/")
    services.stop("gateway")
    return figures


async def main(sizes):
    with ExitStack() as held:
        folder, port = Path(held.enter_context(tempfile.TemporaryDirectory())), free_port()
        nats, minio = held.enter_context(nats_server(folder)), held.enter_context(minio_server(folder))
        own = {"MODELYARD_HOME": str(folder), "MODELYARD_PORT": str(port), "MODELYARD_ADMIN_KEY": KEY}
        options = {"headers": {"Authorization": f"Bearer {KEY}"}, "cookie_jar": aiohttp.CookieJar(unsafe=True)}
        async with (
            connect(Settings(**nats.settings)) as broker,
            aiohttp.ClientSession(f"http://127.0.0.1:{port}", timeout=aiohttp.ClientTimeout(1800), **options) as http,
        ):
            services, columns = Services(os.environ | nats.variables | minio.variables | own, http), []
            for name in ("gateway", "reaper"):
                held.callback(services.stop, name)
            for old, new in zip([0, *sizes], sizes, strict=False):
                await grow(broker, old, new)
                columns.append(await measure(broker, services, http, folder, new))
                columns[-1]["Memory of NATS, MB"] = psutil.Process(nats.process.pid).memory_info().rss / 1e6
    print(f"{'Submissions':38}", *(f"{size:10,}" for size in sizes))
    for name in columns[0]:
        print(f"{name:38}", *(f"{column[name]:10.1f}" for column in columns))


if __name__ == "__main__":
    asyncio.run(main([LIVE, *(map(int, sys.argv[1:]) if sys.argv[1:] else (10_000, 100_000))]))
