"""The process around a service: its connection, its health, its stages and its periodic loops."""

import asyncio
import os
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import aiohttp
import structlog

from modelyard.artifacts.s3 import S3Access
from modelyard.artifacts.store import Store
from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.claims import Claims
from modelyard.broker.buckets.rows import PRESENCE_TTL, Presence
from modelyard.broker.connection import Broker, BrokerError, connect
from modelyard.broker.connection_options import connection_error
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.events import SCHEMA_VERSION
from modelyard.errors import OperatorError
from modelyard.settings import Settings
from modelyard.system.cancellation import cancel_until_done
from modelyard.system.retry import as_modelyard_error
from modelyard.workers.health import Health
from modelyard.workers.health_port import health_port
from modelyard.workers.logs import configure_logs
from modelyard.workers.loop import WorkerLoop
from modelyard.workers.store_check import check_store
from modelyard.workers.target import AnyStage

# vLLM closes a connection after 5 idle seconds. A request that is sent just then would be lost.
_KEEP_ALIVE = 2

Setup = Callable[["Service"], Awaitable[None]]
"""A service package's `setup`: it adds the stages, loops and probes that make the service what it is."""


class Service:
    def __init__(self, name: str, settings: Settings, broker: Broker, tasks: asyncio.TaskGroup) -> None:
        self.name = name
        self.settings = settings
        self.broker = broker
        self.claims = Claims(broker.bucket(catalog.CLAIMS), settings.lease)
        self.health = Health()
        self._workers = broker.bucket(catalog.WORKERS)
        self.cleanups = AsyncExitStack()
        """Run after the jobs have drained, while NATS is still connected."""
        self._group = tasks
        self._tasks: list[asyncio.Task[None]] = []
        self._loops: list[WorkerLoop] = []
        self._presence_key = f"{name}/{socket.gethostname()}/{os.getpid()}"

    def open_store(self, *, write: bool, multipart: bool = False, connections: int = 16) -> Store:
        """The service is ready only while this store passes its probe."""
        store = Store(S3Access.of(self.settings, connections), self.broker.installation)
        self.health.probes.append(lambda: check_store(store, self.broker, write=write, multipart=multipart))
        return store

    async def open_http(self) -> aiohttp.ClientSession:
        """For speaking to engines. Callers bound how many requests are in flight."""
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE))
        return await self.cleanups.enter_async_context(session)

    async def add_stage(self, stage: AnyStage) -> None:
        loop = WorkerLoop(stage, self.broker, self.claims, self.settings, self.health)
        await loop.subscribe()
        self._loops.append(loop)
        self.every(self.settings.lease, loop.repair_consumers, when_ready=False)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs until the service stops. An exception ends the process."""
        self._tasks.append(self._group.create_task(work))

    def every(self, seconds: float, step: Callable[[], Awaitable[object]], *, when_ready: bool = True) -> None:
        """Repeat a step, whatever goes wrong in one round."""

        async def repeat() -> None:
            while True:
                if when_ready:
                    await self.health.wait_until_ready()
                try:
                    await step()
                except BrokerError:
                    pass
                except Exception as failure:
                    error = as_modelyard_error(failure)
                    if isinstance(error, OperatorError):
                        self.health.turn_unready(error)
                    else:
                        structlog.get_logger().warning(error.message, exc_info=error.code == "internal_error")
                await asyncio.sleep(seconds)

        self.spawn(repeat())

    async def _start(self) -> None:
        # Subscribing only queues a command. Once a later request is answered, NATS has it and routes requests here.
        # The client's `flush` would not do: its ping overtakes the queue. A reconnect subscribes again by itself.
        with suppress(BrokerError):
            await self._workers.get(self._presence_key)
        self.spawn(self.health.keep())
        self.spawn(self._announce())
        self.every(0.1, self.broker.journal.flush, when_ready=False)
        await self.broker.faststream.start()

    async def _stop(self) -> None:
        await asyncio.gather(*(loop.drain() for loop in self._loops))
        await self.cleanups.aclose()
        await asyncio.gather(*(cancel_until_done(task, 0.1) for task in self._tasks))
        if self.broker.client.is_connected:
            with suppress(BrokerError):
                await self.broker.journal.flush()
                await self._workers.delete(self._presence_key)

    async def _announce(self) -> None:
        while True:
            if self.broker.client.is_closed:
                # After a protocol or permission error the client does not reconnect, so the process has to end.
                message = f"NATS closed the connection: {self.broker.client.last_error}"
                raise OperatorError("broker_unavailable", message, "Check MODELYARD_NATS_URL and its credentials.")
            self.health.changed.clear()
            problem = self.health.problem and Problem.of(self.health.problem)
            presence = Presence(
                service=self.name,
                host=socket.gethostname(),
                pid=os.getpid(),
                problem=problem or None,
                schema_version=SCHEMA_VERSION,
            )
            with suppress(BrokerError):
                await self._workers.put(self._presence_key, presence)
            with suppress(TimeoutError):
                async with asyncio.timeout(PRESENCE_TTL / 3):
                    await self.health.changed.wait()


@asynccontextmanager
async def running(name: str, setup: Setup, settings: Settings) -> AsyncIterator[Service]:
    configure_logs(settings.log_format, name)
    async with (
        health_port(name, settings) as readiness,
        connect(settings, readiness.note_fault, name) as broker,
        asyncio.TaskGroup() as tasks,
    ):
        configure_logs(settings.log_format, name, broker.journal)
        service = Service(name, settings, broker, tasks)
        readiness.follow(broker.client, service.health)
        try:
            await setup(service)
            await service._start()
            yield service
        finally:
            readiness.is_stopping = True
            await service._stop()


async def serve(name: str, setup: Setup, settings: Settings) -> None:
    """Run a service until SIGTERM or SIGINT, which also end the wait for a NATS that is not there."""
    stop, is_up = asyncio.Event(), False

    async def host() -> None:
        nonlocal is_up
        async with running(name, setup, settings):
            is_up = True
            await stop.wait()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    hosting = asyncio.create_task(host())
    hosting.add_done_callback(lambda _: stop.set())
    await stop.wait()
    if not is_up:
        await cancel_until_done(hosting, 1)
    try:
        with suppress(asyncio.CancelledError):
            await hosting
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        # NATS went away between connecting and subscribing. Whatever restarts the process will wait for it.
        raise (connection_error(first) if isinstance(first, BrokerError) else first) from errors
    structlog.get_logger().info("Stopped")
