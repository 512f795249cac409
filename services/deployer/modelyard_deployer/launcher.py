"""Gets a submission served: the `deploy` stage the first time, and the `restore` stage after that.

The stage of an engine's lead starts its replicas. The stage of each user then routes that user's requests to them.
"""

import time
from collections import Counter
from functools import partial

import aiohttp

from modelyard.broker.connection import Broker
from modelyard.domain.engines.engine import Engine
from modelyard.domain.submissions.events import Checked, Deployed, Failed, Uploaded
from modelyard.domain.submissions.overrides import Overrides
from modelyard.errors import OperatorError, SubmissionError, TransientError
from modelyard.inference.engine_client import EngineClient, EngineError
from modelyard.runtimes.runtime import Runtime
from modelyard.settings import Settings
from modelyard.workers.engine_removal import EngineRemoval
from modelyard.workers.health import Health
from modelyard.workers.stage import Job
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.capacity import Capacity
from modelyard_deployer.engine_start import EngineStart
from modelyard_deployer.plan import due_step
from modelyard_deployer.protection import is_protected
from modelyard_deployer.routes import Routes
from modelyard_deployer.scorers import awaited_scorer
from modelyard_deployer.sharing.adapters import Adapters
from modelyard_deployer.sharing.membership import Member, Membership
from modelyard_deployer.sleeping.sleeper import Sleeper
from modelyard_deployer.startup_check import Blocked, NoCapacity

_CRASHES = ("engine_crashed", "engine_crash_loop", "out_of_memory", "init_failed")
_VERSION_TIMEOUT = 30


class Launcher:
    def __init__(
        self,
        broker: Broker,
        buckets: Buckets,
        routes: Routes,
        membership: Membership,
        runtime: Runtime,
        capacity: Capacity,
        sleeper: Sleeper,
        adapters: Adapters,
        session: aiohttp.ClientSession,
        health: Health,
        settings: Settings,
    ) -> None:
        self._broker = broker
        self._buckets = buckets
        self._routes = routes
        self._membership = membership
        self._runtime = runtime
        self._capacity = capacity
        self._sleeper = sleeper
        self._adapters = adapters
        self._session = session
        self._health = health
        self._settings = settings
        self._start = EngineStart(buckets, routes, runtime, capacity, session, settings)
        self._removal = EngineRemoval(broker, runtime)

    async def deploy(self, job: Job) -> Deployed | None:
        """None while it waits for memory, or for another user to start the engine. It is woken when it can go on."""
        try:
            return await self._launch(job, await self._membership.engine_of(job.state))
        except Blocked as blocked:
            engine = await self._membership.engine_of(job.state)
            if engine and not engine.ready_at and not isinstance(blocked.cause, SubmissionError):
                # A pod that cannot start still holds its GPU, and the next attempt should not see its old error.
                await self._runtime.stop(engine.engine_id)
            raise blocked.cause from None

    async def restore(self, job: Job) -> Failed | None:
        """Only a returned `Failed` fails the submission. A raised error is retried with backoff."""
        engine = await self._membership.engine_of(job.state) or await self._membership.adopt(job.state)
        name, overrides = engine.engine_id, await self._buckets.overrides.get(job.submission_id) or Overrides()
        seen = await self._runtime.observe(name, await self._capacity.placed(name) or 1)
        may_fail = not (seen.up or self._health.problem) and not await is_protected(self._buckets, job.state, overrides)
        is_checked, is_alone = job.state.get(Checked) is not None, len(engine.users) == 1
        if seen.crashes and engine.phase == "awake":
            crash = max(seen.crashes, key=lambda crash: crash.at).error
            # Otherwise only the reconciler counts crashes, because it knows whom they count against.
            own = [one for one in seen.crashes if is_alone and not is_checked and one.at > engine.excused_until]
            count = await self._membership.count_crashes(name, job.submission_id, own)
            is_to_blame = isinstance(crash, SubmissionError) or not (is_checked or isinstance(crash, OperatorError))
            if count > self._settings.max_restarts and may_fail and is_to_blame:
                message = f"The engine crashed {count} times within an hour. {crash.message}"
                return Failed.of(job.stage, SubmissionError("engine_crash_loop", message, crash.hint))
            job.log.warning(f"Starting the engine again. {crash.message}")
        try:
            await self._capacity.require_hardware()
            await self._launch(job, engine)
        except (Blocked, SubmissionError) as failure:
            error = failure.cause if isinstance(failure, Blocked) else failure
            # The same weights have started before, so what has changed since the check is their environment.
            if may_fail and not is_checked and isinstance(error, SubmissionError) and error.code not in _CRASHES:
                return Failed.of(job.stage, error)
            raise TransientError(error.code, error.message, error.hint) from None
        return None

    async def _launch(self, job: Job, engine: Engine | None) -> Deployed | None:
        try:
            awake = await self._awake(job, engine or await self._join(job))
            return await self._serve(job, awake) if awake else None
        except NoCapacity as no_room:
            before = await self._broker.journal.progress(job.submission_id)
            if before is None or before.activity != "waiting":
                job.log.info(str(no_room))
            job.report("waiting", str(no_room))
            return None
        finally:
            # The reaper may have cleaned up already while this worker was slow.
            if (state := await self._broker.events.state(job.submission_id)).ended or not (
                state.live or state.get(Deployed)
            ):
                await self._removal.leave(state)

    async def _join(self, job: Job) -> Engine:
        if reason := await awaited_scorer(self._buckets, job.state, self._settings):
            await self._capacity.add_placeholder(job.submission_id)
            raise NoCapacity(reason)
        overrides = await self._buckets.overrides.get(job.submission_id) or Overrides()
        engine = await self._membership.join(Member(job.state, overrides), self._capacity.hardware)
        await self._routes.follow(engine, job.submission_id)
        if engine.engine_id != job.submission_id:
            job.log.info(f"Joining the engine {engine.engine_id}, which has the same weights")
            await self._buckets.costs.book(engine, is_running=bool(engine.answered))
        return engine

    async def _awake(self, job: Job, found: Engine) -> Engine | None:
        """None if the engine sleeps on."""
        engine: Engine | None = found
        if found.phase == "stopping":
            lead = await self._membership.lead_of(found)
            if lead and lead.submission_id == job.submission_id:
                engine = await self._sleeper.stop(found)
        if engine and engine.phase == "asleep" and await self._sleeper.is_asked_for(engine, job.state):
            engine = await self._sleeper.wake(engine)
        return engine if engine and engine.phase == "awake" else None

    async def _serve(self, job: Job, engine: Engine) -> Deployed | None:
        name, lead = engine.engine_id, await self._membership.lead_of(engine)
        if lead is None:
            return None
        if lead.submission_id == job.submission_id and (members := await self._membership.live_members(engine)):
            await self._start.run(job, engine, members, partial(self._wake_others, members[1:]))
        elif not engine.answered:
            job.report("deploying", f"waiting for the engine {name}")
            if not await self._buckets.claims.is_held(due_step(lead), lead.submission_id):
                await self._broker.events.wake(due_step(lead), lead.submission_id)
        reservation, now = await self._capacity.reservation(name), await self._buckets.engines.get(name)
        if not (
            now and reservation and reservation.devices and (version := await self._route(job, now, reservation.placed))
        ):
            return None
        spec = self._capacity.spec(now, reservation)
        # Replicas on one machine may share a GPU; pods never do.
        devices = [device for replica in spec.replicas for device in replica]
        return Deployed(
            runtime=self._runtime.name,
            resource_name=self._runtime.resource_name(name),
            engine=spec.engine,
            engine_version=version,
            gpu_counts=Counter(device.name for device in (devices if spec.node else set(devices)) if device.is_gpu),
            engine_id=name if name != job.submission_id else None,
            cold_start=now.cold_start,
        )

    async def _route(self, job: Job, engine: Engine, replicas: int) -> str | None:
        """Sends its requests to each replica that has answered and has its adapter. Returns the engine's version."""
        name, adapter, started = engine.engine_id, job.state.require(Uploaded).adapter, time.monotonic()
        running = (await self._runtime.observe(name, replicas)).urls
        routed = [url for url in await self._routes.urls(job.submission_id) if url in running]
        for url in (url for url in engine.answered if url in running and url not in routed):
            try:
                if adapter and not await self._adapters.attach(job, name, replicas, url, adapter):
                    continue
            except Exception:
                await self._membership.step_back(name, job.submission_id)
                raise
            # The engine may have gone to sleep meanwhile.
            await self._routes.publish(await self._buckets.engines.get(name) or engine, job.submission_id, url)
            routed.append(url)
            if adapter:
                job.log.info(f"The adapter answered its first request after {time.monotonic() - started:.1f} s")
        if job.stage == "restore" or not routed:
            return None
        try:
            return await EngineClient(self._session, routed[0], name).version(timeout=_VERSION_TIMEOUT)
        except EngineError:
            return None

    async def _wake_others(self, members: list[Member]) -> None:
        for state in (member.state for member in members):
            await self._broker.events.wake(due_step(state), state.submission_id)
