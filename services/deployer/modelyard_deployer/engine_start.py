"""Reserves memory for an engine, starts its missing replicas, and waits until they answer."""

import time
from collections.abc import Awaitable, Callable

import aiohttp

from modelyard.domain.engines.cost import rate_of
from modelyard.domain.engines.engine import Engine
from modelyard.domain.engines.sizing import format_bytes
from modelyard.domain.submissions.events import Uploaded
from modelyard.errors import SubmissionError
from modelyard.runtimes.runtime import Runtime
from modelyard.runtimes.spec import EngineSpec
from modelyard.settings import Settings
from modelyard.workers.stage import Job
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.capacity import Capacity
from modelyard_deployer.routes import Routes
from modelyard_deployer.scorers import awaited_scorer
from modelyard_deployer.sharing.membership import Member
from modelyard_deployer.startup_check import NoCapacity, StartupCheck


class EngineStart:
    def __init__(
        self,
        buckets: Buckets,
        routes: Routes,
        runtime: Runtime,
        capacity: Capacity,
        session: aiohttp.ClientSession,
        settings: Settings,
    ) -> None:
        self._buckets = buckets
        self._routes = routes
        self._runtime = runtime
        self._capacity = capacity
        self._session = session
        self._settings = settings

    async def run(
        self, job: Job, engine: Engine, members: list[Member], on_answer: Callable[[], Awaitable[None]]
    ) -> None:
        """`job` is the lead's. Raises NoCapacity if the engine has to wait."""
        name, replicas = engine.engine_id, max(member.replicas for member in members)
        held, has_served = await self._capacity.reservation(name), any(one.state.has_engine for one in members)
        if (held is None or held.awaits_scorer) and (
            reason := await awaited_scorer(self._buckets, job.state, self._settings)
        ):
            await self._capacity.add_placeholder(name)
            raise NoCapacity(reason)
        seen = await self._runtime.observe(name, replicas)
        first = None if has_served else members[0].replicas
        try:
            reservation, ledger = await self._capacity.reserve(engine, replicas, first, is_running=bool(seen.up))
        except SubmissionError:
            await self._capacity.add_placeholder(name)
            raise
        if reservation.devices is None:
            raise NoCapacity(self._capacity.reason_to_wait(reservation, ledger))
        if not reservation.node:
            rate = rate_of(reservation, self._capacity.hardware, reservation.placed)
            await self._buckets.costs.book(engine, rate, is_running=bool(seen.up))
        spec = self._capacity.spec(engine, reservation).model_copy(update={"is_restart": has_served})
        await self._start(job, spec, [url for url in engine.answered if url in seen.urls], on_answer)

    async def _start(
        self, job: Job, spec: EngineSpec, answered: list[str], on_answer: Callable[[], Awaitable[None]]
    ) -> None:
        name, started = spec.engine_id, time.time()
        # After a scale down there is nothing to start, and so nothing to say.
        if len(answered) < len(spec.replicas):
            _announce(job, spec)
            await self._buckets.engines.update(
                name, lambda old: old.with_(started_at=old.started_at or old.ready_at or started)
            )
        await self._runtime.start(
            spec, lambda done, total: job.report("deploying", "fetching the artifact", done, total)
        )
        if not (await self._runtime.observe(name, len(spec.replicas))).leaving:
            await self._capacity.trim(name)

        async def note_answer(url: str) -> None:
            took = await self._runtime.cold_start(name, url)

            def add(old: Engine) -> Engine:
                urls = list(dict.fromkeys([*old.answered, url]))
                new = old.with_(answered=urls, ready_at=old.ready_at or time.time(), cold_start=took)
                return new if old.phase == "awake" else old

            engine = await self._buckets.engines.update(name, add)
            if engine and not job.state.require(Uploaded).adapter:
                await self._routes.publish(engine, job.submission_id, url)
            await on_answer()
            seconds = time.time() - started if took.total is None else took.total
            parts = f" ({took.parts})" if took.parts else ""
            job.log.info(f"The engine answered its first request after {seconds:.1f} s{parts}")

        check = StartupCheck(self._runtime, self._session, job, spec, answered, note_answer)
        await check.wait(spec.deadline(self._settings.start_timeout))


def _announce(job: Job, spec: EngineSpec) -> None:
    devices = spec.replicas[0]
    names = ", ".join(sorted({device.name for replica in spec.replicas for device in replica}))
    share = (
        f"{len(devices)} x {names}" if spec.node and devices[0].is_gpu else f"{format_bytes(spec.memory)} of {names}"
    )
    each = f" for each of {len(spec.replicas)} replicas" if len(spec.replicas) > 1 else ""
    job.log.info(f"Deploying on the {spec.engine} engine, with {share}{each}")
    if spec.engine == "builtin" and devices[0].is_gpu:
        job.log.warning("This GPU could be running vLLM, which is much faster: install Modelyard's `gpu` extra")
    if spec.image and not spec.node:
        job.log.warning("engine_image is ignored: on one machine, engines run as processes and not as containers")
    job.report("deploying", "creating the Kubernetes objects" if spec.node else "fetching the artifact")
