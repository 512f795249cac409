"""Starts a submission's engines: the `deploy` stage the first time, and the `restore` stage after that."""

import time
from collections import Counter
from functools import partial

import aiohttp

from modelyard.broker.buckets.rows import Endpoints
from modelyard.broker.connection import Broker
from modelyard.domain.engines.sizing import format_bytes
from modelyard.domain.submissions.events import Checked, Deployed, Failed, Submitted
from modelyard.domain.submissions.overrides import Overrides, wanted_replicas
from modelyard.errors import OperatorError, SubmissionError, TransientError
from modelyard.runtimes.runtime import EngineStatus, Runtime
from modelyard.runtimes.spec import EngineSpec
from modelyard.settings import Settings
from modelyard.workers.health import Health
from modelyard.workers.stage import Job
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.capacity import Capacity
from modelyard_deployer.protection import is_protected
from modelyard_deployer.scorers import awaited_scorer
from modelyard_deployer.startup_check import Blocked, NoCapacity, StartupCheck

_CRASHES = ("engine_crashed", "engine_crash_loop", "out_of_memory", "init_failed")


class Launcher:
    def __init__(
        self,
        broker: Broker,
        buckets: Buckets,
        runtime: Runtime,
        capacity: Capacity,
        session: aiohttp.ClientSession,
        health: Health,
        settings: Settings,
    ) -> None:
        self._broker = broker
        self._buckets = buckets
        self._runtime = runtime
        self._capacity = capacity
        self._session = session
        self._health = health
        self._settings = settings

    async def deploy(self, job: Job) -> Deployed | None:
        """None while there is no free memory. The reconciler wakes the stage when there is."""
        try:
            return await self._launch(job, *(await self._observe(job))[1:])
        except Blocked as blocked:
            if not isinstance(blocked.cause, SubmissionError):
                # A pod that cannot start still holds its GPU, and the next attempt should not see its old error.
                await self._runtime.stop(job.submission_id)
            raise blocked.cause from None

    async def restore(self, job: Job) -> Failed | None:
        """Only a returned `Failed` fails the submission. A raised error is retried with backoff."""
        overrides, replicas, seen = await self._observe(job)
        may_fail = not (seen.up or self._health.problem) and not await is_protected(self._buckets, job.state, overrides)
        is_checked = job.state.get(Checked) is not None
        if seen.crashes:
            crash = max(seen.crashes, key=lambda crash: crash.at).error
            # Once a model has passed its check, only the reconciler counts crashes: those of replicas that served.
            count = await self._capacity.count_crashes(job.submission_id, () if is_checked else seen.crashes)
            is_to_blame = isinstance(crash, SubmissionError) or not (is_checked or isinstance(crash, OperatorError))
            if count > self._settings.max_restarts and may_fail and is_to_blame:
                message = f"The engine crashed {count} times within an hour. {crash.message}"
                return Failed.of(job.stage, SubmissionError("engine_crash_loop", message, crash.hint))
            job.log.warning(f"Starting the engine again. {crash.message}")
        try:
            await self._capacity.require_hardware()
            await self._launch(job, replicas, seen)
        except (Blocked, SubmissionError) as failure:
            error = failure.cause if isinstance(failure, Blocked) else failure
            # The same weights have started before, so what has changed since the check is their environment.
            if may_fail and not is_checked and isinstance(error, SubmissionError) and error.code not in _CRASHES:
                return Failed.of(job.stage, error)
            await self._capacity.add_placeholder(job.submission_id)
            raise TransientError(error.code, error.message, error.hint) from None
        return None

    async def _observe(self, job: Job) -> tuple[Overrides, int, EngineStatus]:
        overrides = await self._buckets.overrides.get(job.submission_id) or Overrides()
        replicas = wanted_replicas(job.state.require(Submitted), overrides)
        return overrides, replicas, await self._runtime.observe(job.submission_id, replicas)

    async def _launch(self, job: Job, replicas: int, seen: EngineStatus) -> Deployed | None:
        try:
            if reason := await awaited_scorer(self._buckets.aliases, job.state, self._settings.default_reward_model):
                await self._capacity.add_placeholder(job.submission_id)
                raise NoCapacity(reason)
            reservation, ledger = await self._capacity.reserve(job.state, replicas, is_running=bool(seen.up))
            if reservation.devices is None:
                raise NoCapacity(self._capacity.reason_to_wait(reservation, ledger))
            return await self._start(job, self._capacity.spec(job.state, reservation))
        except NoCapacity as no_room:
            before = await self._broker.journal.progress(job.submission_id)
            if before is None or before.activity != "waiting":
                job.log.info(str(no_room))
            job.report("waiting", str(no_room))
            return None
        finally:
            # The reaper may have cleaned up already while this worker was slow.
            if not (await self._broker.events.state(job.submission_id)).live:
                await self._undo(job.submission_id)

    async def _start(self, job: Job, spec: EngineSpec) -> Deployed | None:
        started = time.monotonic()
        serving = await self._buckets.endpoints.get(job.submission_id) or Endpoints(urls=[])
        # After a scale down there is nothing to start, and so nothing to say.
        starts_any = len(serving.urls) < len(spec.replicas)
        if starts_any:
            _announce(job, spec)
        await self._runtime.start(
            spec, lambda done, total: job.report("deploying", "fetching the artifact", done, total)
        )
        if not (await self._runtime.observe(job.submission_id, len(spec.replicas))).leaving:
            await self._capacity.trim(job.submission_id)
        check = StartupCheck(self._runtime, self._session, job, spec, serving.urls, partial(self._publish, job))
        version = await check.wait(spec.deadline(self._settings.start_timeout))
        if version is None:
            return None
        if starts_any:
            job.log.info(f"The engine answered its first request after {time.monotonic() - started:.1f} s")
        # Replicas on one machine may share a GPU; pods never do.
        devices = [device for replica in spec.replicas for device in replica]
        return Deployed(
            runtime=self._runtime.name,
            resource_name=self._runtime.resource_name(job.submission_id),
            engine=spec.engine,
            engine_version=version,
            gpu_counts=Counter(device.name for device in (devices if spec.node else set(devices)) if device.is_gpu),
        )

    async def _publish(self, job: Job, url: str) -> None:
        def add(old: Endpoints | None) -> Endpoints:
            urls, draining = (old.urls, old.draining) if old else ([], [])
            return Endpoints(urls=list(dict.fromkeys([*urls, url])), draining=[one for one in draining if one != url])

        await self._buckets.endpoints.change(job.submission_id, add)

    async def _undo(self, submission_id: str) -> None:
        await self._buckets.endpoints.delete(submission_id)
        await self._runtime.stop(submission_id)
        await self._capacity.release(submission_id)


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
