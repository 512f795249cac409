"""Loads adapters into an engine's replicas, notices those that a replica has lost, and unloads those without a user."""

import asyncio
from contextlib import suppress

import aiohttp

from modelyard.domain.engines.engine import Engine
from modelyard.domain.submissions.events import Adapter, Uploaded
from modelyard.errors import SubmissionError
from modelyard.inference.engine_client import EngineClient, EngineError
from modelyard.runtimes.runtime import Runtime
from modelyard.workers.stage import Job
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.routes import Routes
from modelyard_deployer.startup_check import first_request

_LIST_TIMEOUT = 10
# A runtime shows a crash a moment after the connection has broken.
_CRASH_SHOWS_WITHIN = 5


class Adapters:
    def __init__(
        self, buckets: Buckets, routes: Routes, runtime: Runtime, session: aiohttp.ClientSession, timeout: float
    ) -> None:
        self._buckets = buckets
        self._routes = routes
        self._runtime = runtime
        self._session = session
        self._timeout = timeout
        self._with_adapters: set[str] = set()

    async def attach(self, job: Job, engine_id: str, replicas: int, url: str, adapter: Adapter) -> bool:
        """False if the replica is down. One adapter is tried at a time, so that a crash has only one suspect."""
        replica = EngineClient(self._session, url, adapter.name)
        job.report("deploying", "loading the adapter")
        folder = await self._runtime.fetch_adapter(engine_id, url, adapter.artifact)
        async with self._buckets.locks.kept(_lock_of(engine_id), job.submission_id):
            try:
                loaded = await replica.models(timeout=_LIST_TIMEOUT)
            except EngineError:
                return False
            try:
                if adapter.name not in loaded:
                    await replica.load_adapter(adapter.name, folder, timeout=self._timeout)
                await first_request(replica, job.state.require(Uploaded), self._timeout)
            except EngineError as error:
                cause = error.message if error.status else await self._crash(engine_id, replicas)
                if cause is None:
                    raise
                hint = "Resubmit with adapter_mode: merge."
                raise SubmissionError("adapter_failed", f"The engine cannot apply the adapter. {cause}", hint) from None
        return True

    async def reconcile(self) -> None:
        engines = [engine for engine in await self._buckets.engines.all() if engine.phase == "awake"]
        self._with_adapters = {
            engine.engine_id
            for engine in engines
            if engine.engine_id in self._with_adapters
            or engine.setup.adapter
            or any(user.adapter for user in engine.users)
        }
        replicas = [
            (engine, url) for engine in engines if engine.engine_id in self._with_adapters for url in engine.answered
        ]
        await asyncio.gather(*(self._reconcile(engine, url) for engine, url in replicas))

    async def _reconcile(self, engine: Engine, url: str) -> None:
        """A container that restarts keeps its address, but not its adapters."""
        replica = EngineClient(self._session, url, engine.engine_id)
        # Read the routes first, so that an adapter that is loaded in between is not taken for lost.
        routed = [user for user in engine.users if user.adapter and url in await self._routes.urls(user.submission_id)]
        with suppress(EngineError):
            loaded = set(await replica.models(timeout=_LIST_TIMEOUT))
            for user in (user for user in routed if user.adapter not in loaded):
                await self._routes.withdraw(user.submission_id, url)
            if _unused(engine, loaded):
                async with self._buckets.locks.held(_lock_of(engine.engine_id)):
                    for name in _unused(await self._buckets.engines.get(engine.engine_id) or engine, loaded):
                        await replica.unload_adapter(name, timeout=_LIST_TIMEOUT)

    async def _crash(self, engine_id: str, replicas: int) -> str | None:
        """What the engine said as it crashed, unless something else ended it."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CRASH_SHOWS_WITHIN):
                while not (crashes := (await self._runtime.observe(engine_id, replicas)).crashes):
                    await self._runtime.changed(0.2)
                return next(
                    (crash.error.message for crash in crashes if isinstance(crash.error, SubmissionError)), None
                )
        return None


def _lock_of(engine_id: str) -> str:
    return f"adapters/{engine_id}"


def _unused(engine: Engine, loaded: set[str]) -> set[str]:
    """If the engine's own name is missing, another engine has been given this address."""
    wanted = {engine.engine_id, *(user.adapter for user in engine.users if user.adapter)}
    return {name for name in loaded - wanted if name.startswith("lora-")} if engine.engine_id in loaded else set()
