"""The deployer's periodic check of what should run against what does. It wakes stages, which do the work."""

from contextlib import suppress

from modelyard.broker.buckets.engines import turn_on
from modelyard.broker.buckets.rows import Endpoints
from modelyard.broker.connection import Broker
from modelyard.domain.engines.cost import rate_of
from modelyard.domain.engines.engine import Engine
from modelyard.domain.engines.ledger import Ledger, Reservation
from modelyard.domain.submissions.events import Checked
from modelyard.domain.submissions.record import Activity, Progress
from modelyard.domain.submissions.state import State
from modelyard.errors import SubmissionError
from modelyard.runtimes.runtime import EngineStatus, Runtime
from modelyard.settings import Settings
from modelyard.system import clock
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.capacity import Capacity, placeholder
from modelyard_deployer.plan import Situation, condition_of, due_step, following, next_endpoints, next_step
from modelyard_deployer.protection import is_protected
from modelyard_deployer.replica_watch import ReplicaWatch
from modelyard_deployer.routes import Routes
from modelyard_deployer.scorers import awaited_scorer
from modelyard_deployer.sharing.membership import Member, Membership
from modelyard_deployer.sleeping.sleeper import Sleeper


class Reconciler:
    def __init__(
        self,
        broker: Broker,
        buckets: Buckets,
        routes: Routes,
        membership: Membership,
        runtime: Runtime,
        capacity: Capacity,
        sleeper: Sleeper,
        watch: ReplicaWatch,
        settings: Settings,
    ) -> None:
        self._broker = broker
        self._buckets = buckets
        self._routes = routes
        self._membership = membership
        self._runtime = runtime
        self._capacity = capacity
        self._sleeper = sleeper
        self._watch = watch
        self._settings = settings

    async def run(self) -> None:
        if not await self._capacity.recall_hardware():
            return
        # In this order, because an engine gets its row before its reservation.
        ledger, engines = await self._capacity.admit(), await self._buckets.engines.all()
        waiting = await self._without_row(ledger, engines)
        await self._tend_uploads(ledger)
        situations: list[Situation] = []
        for engine_id in (engine.engine_id for engine in engines if engine.phase == "awake"):
            for now in await self._observe(engine_id, ledger):
                await self._reconcile(now)
                situations.append(now)
        self._watch.follow(situations)
        await self._sleeper.review(engines, ledger, situations, waiting)

    async def _without_row(self, ledger: Ledger, engines: list[Engine]) -> list[State]:
        """Adopts the engines of an earlier release. Returns the submissions that wait for a scorer before they join."""
        known, users = {engine.engine_id for engine in engines}, {name for one in engines for name in one.user_ids}
        waiting = []
        for entry in (entry for entry in ledger.of_engines if entry.engine_id not in known):
            state = await self._broker.events.state(entry.engine_id)
            if not state.live or entry.engine_id in users:
                if entry.devices is None and await self._buckets.engines.get(entry.engine_id) is None:
                    await self._capacity.release(entry.engine_id)
            elif state.has_engine or not entry.awaits_scorer:
                await self._membership.adopt(state)
            else:
                waiting.append(state)
                if reason := await self._scorer_awaited_by(state):
                    await self._report(state, "waiting", reason)
                else:
                    await self._wake(state)
        return waiting

    async def _tend_uploads(self, ledger: Ledger) -> None:
        """Frees the memory of an uploader that has died, and says why one that is alive has to wait."""
        for entry in ledger.reservations:
            if (name := entry.upload_of) is None:
                continue
            claim = await self._buckets.claims.get("upload", name)
            # After an outage of NATS, an uploader that is still at work needs a moment to renew its claim.
            if not (claim and claim.holder and clock.now() < claim.until + self._settings.lease):
                await self._capacity.release_unless_renewed(entry)
            elif entry.devices is None:
                detail = f"Calibrating cannot start yet. {self._capacity.reason_to_wait(entry, ledger)}"
                progress = Progress(worker_stage="upload", activity="waiting", detail=detail)
                if await self._broker.journal.progress(name) != progress:
                    self._broker.journal.report(name, progress)

    async def _observe(self, engine_id: str, ledger: Ledger) -> list[Situation]:
        engine, held = await self._buckets.engines.get(engine_id), ledger.find(engine_id)
        if engine is None or engine.phase != "awake":
            return []
        members, reservation = await self._membership.live_members(engine), held or placeholder(engine_id)
        # Read the routes before the replicas, so that one that is published in between is not taken for dead.
        routes = [await self._routes.get(member.state.submission_id) for member in members]
        # A replica may have been placed and started since the ledger was read.
        if engine.answered or any(row.urls for row in routes):
            reservation = await self._capacity.reservation(engine_id) or reservation
        # The ledger's count, because only the launcher may make a replica leave.
        seen = await self._runtime.observe(engine_id, reservation.placed)
        await self._meter(engine, reservation, seen)
        if not members:
            # The reaper removes running engines, after the grace period.
            if held and reservation.devices is None:
                await self._capacity.release(engine_id)
            return []
        if gone := set(engine.answered) - set(seen.urls):
            await self._buckets.engines.update(
                engine_id, lambda old: old.with_(answered=[url for url in old.answered if url not in gone])
            )
        replicas = max(member.replicas for member in members) if reservation.devices else members[0].replicas
        no_room = await self._reason_to_wait(members[0].state, reservation, ledger) or seen.waiting
        situations = []
        for member, before in zip(members, routes, strict=True):
            name = member.state.submission_id
            endpoints = await self._reroute(engine, name, before, seen)
            had_served = not set(before.urls).issubset([*endpoints.urls, *endpoints.draining])
            claim = await self._buckets.claims.get("restore", name) if len(endpoints.urls) < replicas else None
            situations.append(
                Situation(
                    state=member.state,
                    engine=engine,
                    is_lead=member is members[0],
                    reservation=reservation,
                    seen=seen,
                    replicas=replicas,
                    published=frozenset(endpoints.urls),
                    no_room=no_room,
                    is_crash_loop=await self._is_crash_loop(engine, member, members, seen, had_served),
                    failure=claim.last_cause if claim else None,
                    is_waking=endpoints.sleep is not None,
                )
            )
        return situations

    async def _meter(self, engine: Engine, reservation: Reservation, seen: EngineStatus) -> None:
        """A pod that waits for a node costs nothing, and an autoscaler may have added pods."""
        is_scheduled = not reservation.node or (seen.intact and not seen.waiting)
        rate = rate_of(reservation, self._capacity.hardware, max(seen.up, reservation.placed if is_scheduled else 0))
        await self._buckets.costs.book(engine, rate, is_running=bool(seen.up))

    async def _reroute(self, engine: Engine, submission_id: str, before: Endpoints, seen: EngineStatus) -> Endpoints:
        after = following(next_endpoints(before, seen), engine, submission_id)
        if after != before:
            # If the row has changed meanwhile, the next round sees to it.
            await self._routes.change(submission_id, lambda old: after if old == before else old)
        return after

    async def _is_crash_loop(
        self, engine: Engine, member: Member, members: list[Member], seen: EngineStatus, had_served: bool
    ) -> bool:
        """A crash counts against the user that is being checked. Only if none is new does it count against all."""
        state = member.state
        if not (seen.crashes and state.has_engine):
            return False
        others = [one.state for one in members if one is not member]
        # A user that has just failed, or that is loading its adapter, is a better suspect than any other.
        is_suspect = len(members) == len(engine.users) and all(other.has_engine for other in others)
        counted = [crash for crash in seen.crashes if crash.at > engine.excused_until]
        if state.get(Checked):
            is_suspect = is_suspect and had_served and all(other.get(Checked) for other in others)
            counted = [crash for crash in counted if isinstance(crash.error, SubmissionError)]
        elif is_suspect and others:
            is_suspect = await self._buckets.locks.holder(turn_on(engine.engine_id)) == f"check/{state.submission_id}"
        counted = counted if is_suspect else []
        crashes = await self._membership.count_crashes(engine.engine_id, state.submission_id, counted)
        return crashes > self._settings.max_restarts and not await is_protected(self._buckets, state, member.overrides)

    async def _reason_to_wait(self, lead: State, reservation: Reservation, ledger: Ledger) -> str | None:
        if reservation.placed < reservation.replicas:
            return self._capacity.reason_to_wait(reservation, ledger)
        return await self._scorer_awaited_by(lead) if reservation.awaits_scorer else None

    async def _scorer_awaited_by(self, state: State) -> str | None:
        # If the scorer has failed, the deploy stage is woken and reports the error.
        with suppress(SubmissionError):
            return await awaited_scorer(self._buckets, state, self._settings)
        return None

    async def _reconcile(self, now: Situation) -> None:
        if now.state.has_engine:
            await self._routes.record(now.state.submission_id, condition_of(now))
        if next_step(now):
            await self._wake(now.state)
        elif not now.seen.urls:
            await self._report(now.state, "waiting" if now.no_room else "deploying", now.no_room or now.seen.doing)

    async def _wake(self, state: State) -> None:
        if not await self._buckets.claims.is_held(due_step(state), state.submission_id):
            await self._broker.events.wake(due_step(state), state.submission_id)

    async def _report(self, state: State, activity: Activity, detail: str) -> None:
        progress = Progress(worker_stage=due_step(state), activity=activity, detail=detail)
        if await self._broker.journal.progress(state.submission_id) != progress:
            self._broker.journal.report(state.submission_id, progress)
