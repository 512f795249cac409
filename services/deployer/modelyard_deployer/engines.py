"""Bringing a submission's engines up, the first time and again."""

import time
from collections import Counter

import aiohttp

from modelyard.broker.connection import Broker
from modelyard.broker.rows import Endpoints
from modelyard.domain.events import Deployed, Submitted, Uploaded
from modelyard.domain.ids import resource_name
from modelyard.domain.sizing import in_units
from modelyard.errors import SubmissionError, TransientError
from modelyard.runtimes.ledger import Reservation
from modelyard.runtimes.runtime import Runtime
from modelyard.runtimes.spec import EngineSpec
from modelyard.settings import Settings
from modelyard.workers.stage import Job
from modelyard_deployer.admission import reason_to_wait
from modelyard_deployer.capacity import Capacity
from modelyard_deployer.readiness import wait_until_ready


class Engines:
    def __init__(
        self, broker: Broker, runtime: Runtime, capacity: Capacity, session: aiohttp.ClientSession, settings: Settings
    ) -> None:
        self._broker = broker
        self._runtime = runtime
        self._capacity = capacity
        self._session = session
        self._settings = settings

    async def deploy(self, job: Job) -> Deployed | None:
        """None while there is no room; the reconciler wakes the stage when there is."""
        try:
            spec = await self._reserve(job)
            return await self._start(job, spec) if spec else None
        finally:
            # The reaper may have been and gone while this worker was slow.
            if not (await self._broker.events.state(job.submission_id)).live:
                await self._undo(job.submission_id)

    async def restore(self, job: Job) -> None:
        found = await self._runtime.observe(job.submission_id, job.state.require(Submitted).replicas)
        if crash := next((replica.crash for replica in found if replica.crash), None):
            count = await self._capacity.count_crash(job.submission_id)
            if count > self._settings.max_restarts:
                message = f"The engine crashed {count} times within an hour. {crash.message}"
                raise SubmissionError("engine_crash_loop", message, crash.hint)
            job.log.warning(f"Starting the engine again. {crash.message}")
        try:
            await self.deploy(job)
        except SubmissionError as error:
            if error.code != "engine_crashed":
                raise
            # It has run before, so one bad start does not prove the model wrong.
            raise TransientError(error.code, error.message, error.hint) from error

    async def _reserve(self, job: Job) -> EngineSpec | None:
        found = await self._runtime.observe(job.submission_id, job.state.require(Submitted).replicas)
        reservation, ledger = await self._capacity.reserve(job.state, is_running=any(one.url for one in found))
        if reservation.devices is not None:
            return self._spec(job, reservation)
        reason = reason_to_wait(reservation, ledger, self._capacity.hardware)
        before = await self._broker.journal.progress(job.submission_id)
        if before is None or before.activity != "waiting":
            job.log.info(reason)
        job.report("waiting", reason)
        return None

    def _spec(self, job: Job, reservation: Reservation) -> EngineSpec:
        uploaded, hardware = job.state.require(Uploaded), self._capacity.hardware
        devices = {device.id: device for device in hardware.devices}
        return EngineSpec(
            submission_id=job.submission_id,
            engine=hardware.engine,
            artifact=uploaded.artifact,
            kind=uploaded.kind,
            quantization=uploaded.quantization,
            context_length=uploaded.generation_params.context_length,
            best_of=uploaded.generation_params.best_of,
            memory=reservation.need.memory,
            kv_cache=reservation.need.kv_cache,
            replicas=[[devices[name] for name in replica] for replica in reservation.devices or []],
        )

    async def _start(self, job: Job, spec: EngineSpec) -> Deployed:
        started = time.monotonic()
        devices = [device for replica in spec.replicas for device in replica]
        names = ", ".join(sorted({device.name for device in devices}))
        job.log.info(f"Deploying on the {spec.engine} engine, with {in_units(spec.memory)} of {names}")
        if spec.engine == "builtin" and devices[0].is_gpu:
            job.log.warning("This GPU could be running vLLM, which is much faster: install Modelyard's `gpu` extra")
        job.report("deploying", "fetching the artifact")
        await self._runtime.start(
            spec, lambda done, total: job.report("deploying", "fetching the artifact", done, total)
        )
        job.report("deploying", f"starting the {spec.engine} engine")
        urls, version = await wait_until_ready(
            self._runtime,
            self._session,
            job.submission_id,
            job.state.require(Uploaded),
            len(spec.replicas),
            self._settings.start_timeout,
        )
        await self._broker.endpoints.put(job.submission_id, Endpoints(urls=urls))
        job.log.info(f"The engine answered its first request after {time.monotonic() - started:.1f} s")
        return Deployed(
            runtime=self._runtime.name,
            resource_name=resource_name(job.submission_id),
            engine=spec.engine,
            engine_version=version,
            gpu_counts=Counter(device.name for device in set(devices) if device.is_gpu),
        )

    async def _undo(self, submission_id: str) -> None:
        await self._broker.endpoints.delete(submission_id)
        await self._runtime.stop(submission_id)
        await self._capacity.release(submission_id)
