"""The deployer's periodic check of what should run against what does. It wakes stages, which do the work."""

from contextlib import suppress

from modelyard.broker.buckets.rows import Condition, Endpoints
from modelyard.broker.connection import Broker
from modelyard.domain.engines.ledger import Ledger, Reservation
from modelyard.domain.submissions.events import Checked, Submitted
from modelyard.domain.submissions.overrides import Overrides, wanted_replicas
from modelyard.domain.submissions.record import Activity, Progress
from modelyard.domain.submissions.state import StageName, State
from modelyard.errors import SubmissionError, with_hint
from modelyard.runtimes.runtime import Runtime
from modelyard.settings import Settings
from modelyard.workers.logs import log_of
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.capacity import Capacity
from modelyard_deployer.plan import Situation, condition_of, next_endpoints, next_step
from modelyard_deployer.protection import is_protected
from modelyard_deployer.replica_watch import ReplicaWatch
from modelyard_deployer.scorers import awaited_scorer


class Reconciler:
    def __init__(
        self,
        broker: Broker,
        buckets: Buckets,
        runtime: Runtime,
        capacity: Capacity,
        watch: ReplicaWatch,
        settings: Settings,
    ) -> None:
        self._broker = broker
        self._buckets = buckets
        self._runtime = runtime
        self._capacity = capacity
        self._watch = watch
        self._settings = settings

    async def run(self) -> None:
        if not await self._capacity.recall_hardware():
            return
        ledger = await self._capacity.admit()
        situations = []
        for reservation in ledger.reservations:
            situations.append(await self._observe(reservation, ledger))
            await self._reconcile(situations[-1])
        self._watch.follow(situations)

    async def _observe(self, reservation: Reservation, ledger: Ledger) -> Situation:
        name = reservation.engine_id
        state = await self._broker.events.state(name)
        overrides, submitted = await self._buckets.overrides.get(name) or Overrides(), state.get(Submitted)
        replicas = wanted_replicas(submitted, overrides) if submitted else reservation.replicas
        # Read the endpoints before the engines, so that an engine that is published in between is not taken for dead.
        before = await self._buckets.endpoints.get(name) or Endpoints(urls=[])
        # The ledger's count, because only the launcher may make a replica leave.
        seen = await self._runtime.observe(name, reservation.placed)
        endpoints = next_endpoints(before, seen)
        if endpoints != before:
            # If the row has changed meanwhile, the next round sees to it.
            await self._buckets.endpoints.change(name, lambda old: endpoints if old == before else old)
        crashes = 0
        if seen.crashes and state.has_engine:
            had_served = not set(before.urls).issubset([*endpoints.urls, *endpoints.draining])
            counted = [crash for crash in seen.crashes if had_served and isinstance(crash.error, SubmissionError)]
            crashes = await self._capacity.count_crashes(name, counted if state.get(Checked) else seen.crashes)
        is_crash_loop = crashes > self._settings.max_restarts and not await is_protected(
            self._buckets, state, overrides
        )
        claim = await self._buckets.claims.get("restore", name) if len(endpoints.urls) < replicas else None
        return Situation(
            state=state,
            reservation=reservation,
            seen=seen,
            replicas=replicas,
            published=frozenset(endpoints.urls),
            no_room=await self._reason_to_wait(state, reservation, ledger) or seen.waiting,
            is_crash_loop=is_crash_loop,
            failure=claim.last_cause if claim else None,
        )

    async def _reason_to_wait(self, state: State, reservation: Reservation, ledger: Ledger) -> str | None:
        if reservation.placed < reservation.replicas:
            return self._capacity.reason_to_wait(reservation, ledger)
        # If the scorer has failed, the deploy stage is woken and reports the error.
        with suppress(SubmissionError):
            if reservation.awaits_scorer:
                return await awaited_scorer(self._buckets.aliases, state, self._settings.default_reward_model)
        return None

    async def _reconcile(self, now: Situation) -> None:
        name = now.state.submission_id
        if now.state.has_engine:
            await self._record(name, condition_of(now))
        match next_step(now):
            case "leave_queue":
                await self._capacity.release(name)
            case "deploy" | "restore" as due if not await self._buckets.claims.is_held(due, name):
                await self._broker.events.wake(due, name)
            case None if now.state.live and not now.seen.urls:
                stage: StageName = "deploy" if now.state.due == "deploy" else "restore"
                activity: Activity = "waiting" if now.no_room else "deploying"
                progress = Progress(worker_stage=stage, activity=activity, detail=now.no_room or now.seen.doing)
                if await self._broker.journal.progress(name) != progress:
                    self._broker.journal.report(name, progress)

    async def _record(self, name: str, condition: Condition) -> None:
        before = await self._buckets.conditions.get(name)
        if condition == before:
            return
        await self._buckets.conditions.put(name, condition)
        # The reaper may have cleaned up since the state was read.
        if not (await self._broker.events.state(name)).live:
            await self._buckets.conditions.delete(name)
            return
        old, new = before.alert if before else None, condition.alert
        if new and (old is None or old.code != new.code):
            log_of(name).error(f"Alert: {with_hint(new.message, new.hint)}", code=new.code)
        elif old and not new:
            log_of(name).info("The alert is over")
