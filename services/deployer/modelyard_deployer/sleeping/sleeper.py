"""Puts engines to sleep and wakes them. A sleeping engine is stopped, and has only its row."""

import asyncio
import time
from collections.abc import Collection, Mapping

import aiohttp
from cachetools import TTLCache

from modelyard.broker.buckets.rows import Condition, LastUse
from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.engines.cost import Amount
from modelyard.domain.engines.engine import Engine
from modelyard.domain.engines.ledger import Ledger
from modelyard.domain.submissions.state import State
from modelyard.errors import ModelyardError, OperatorError, SubmissionError
from modelyard.inference.draining import drain
from modelyard.inference.engine_client import EngineClient
from modelyard.runtimes.runtime import Runtime
from modelyard.settings import Settings
from modelyard.workers.logs import log_of
from modelyard_deployer import placement
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.capacity import Capacity
from modelyard_deployer.plan import Situation, due_step
from modelyard_deployer.protection import guarded_models
from modelyard_deployer.routes import Routes
from modelyard_deployer.scorers import scorers_for
from modelyard_deployer.sharing.membership import Membership
from modelyard_deployer.sleeping.plan import Idle, idleness, to_free_nodes, to_make_room

# How long the cluster's scheduler gets to place a waiting pod where a sleeper was.
_SCHEDULING = 10
# There may be thousands of sleepers, and their rows do not change, so they are looked at rarely.
_RECHECK = 30


class Sleeper:
    def __init__(
        self,
        events: EventLog,
        buckets: Buckets,
        routes: Routes,
        membership: Membership,
        runtime: Runtime,
        capacity: Capacity,
        session: aiohttp.ClientSession,
        settings: Settings,
    ) -> None:
        self._events = events
        self._buckets = buckets
        self._routes = routes
        self._membership = membership
        self._runtime = runtime
        self._capacity = capacity
        self._session = session
        self._settings = settings
        self._upgraded_at = 0.0
        self._checked: TTLCache[tuple[str, float, int], bool] = TTLCache(100_000, _RECHECK)

    async def review(
        self, engines: list[Engine], ledger: Ledger, situations: list[Situation], waiting: list[State]
    ) -> None:
        """`waiting` are the submissions that have no engine yet, because they wait for a scorer."""
        sleepers = [engine for engine in engines if engine.state == "asleep"]
        # An older gateway does not report its chats, so idleness is known only from when the last one has gone.
        if is_upgrading := await self._membership.is_upgrading():
            self._upgraded_at = time.time()
        is_crowded = any(now.no_room for now in situations)
        is_crowded |= any(entry.upload_of and not entry.devices for entry in ledger.reservations)
        if not (sleepers or is_crowded or self._settings.idle_timeout):
            return
        # A model that waits for its twin may have to make room for it.
        compared = {one.submission_id for one in await self._buckets.measurements.queued() if one.twin}
        needed = await self._needed([*waiting, *(now.state for now in situations)], compared)
        uses = await self._buckets.last_use.items()
        for engine in sleepers:
            await self._tend(
                engine, ledger, _last_use(engine, uses) > engine.last_use or not needed.isdisjoint(engine.user_ids)
            )
        if not is_upgrading:
            awake = {now.engine.engine_id: now.engine for now in situations}
            evaluated = compared | await self._buckets.evaluations.submissions_in_use() if is_crowded else set()
            for engine_id, reason in self._choose(engines, ledger, situations, uses, needed, evaluated).items():
                # A checker notes its requests up to a second after its event, which must not wake the engine again.
                states = (now.state for now in situations if now.engine.engine_id == engine_id)
                last_event = max(state.history[-1].timestamp.timestamp() for state in states)
                await self._begin(awake[engine_id], max(_last_use(awake[engine_id], uses), last_event), reason)

    async def sleep_now(self, engine: Engine) -> None:
        """For an admin, who need not wait until it is idle. What never sleeps is refused."""
        if engine.state == "asleep":
            return
        if await self._membership.is_upgrading():
            message = "Some processes run an older release, which cannot wake an engine."
            raise OperatorError("upgrade_unfinished", message, "Finish the upgrade, and try again.")
        live = [member.state for member in await self._membership.live_members(engine)]
        others = [one for one in await self._buckets.engines.all() if one.state != "asleep"]
        awake = [member.state for one in others for member in await self._membership.live_members(one)]
        needed = await self._needed(awake, set())
        if engine.ready_at is None or any(state.due or state.submission_id in needed for state in live):
            message = f"{engine.engine_id} is starting, or serves a model that is being measured or must stay awake."
            hint = "Models that are pinned or have an alias never sleep, nor do the scorers of awake models."
            raise ModelyardError("engine_in_use", message, hint)
        await self._begin(engine, time.time(), "because an admin asked for it")

    async def stop(self, engine: Engine) -> Engine | None:
        """Finishes putting an engine to sleep. Its lead's stage does this, so that only one worker does."""
        name = engine.engine_id
        await self._show_asleep(engine)
        seen = await self._runtime.observe(name, await self._capacity.placed(name))
        # A pod waits for its chats by itself.
        for_chats = (*seen.urls, *seen.leaving) if self._runtime.name == "process" else ()
        clients = [EngineClient(self._session, url, name) for url in for_chats]
        await asyncio.gather(*(drain(client, self._settings.chat_timeout, was_idle=True) for client in clients))
        await self._runtime.stop(name)
        await self._capacity.release(name)
        await self._buckets.costs.book(engine, Amount(), is_running=bool(seen.up))
        return await self._buckets.engines.update(
            name, lambda old: old.with_(phase="asleep", since=time.time()) if old.phase == "stopping" else old
        )

    async def is_asked_for(self, engine: Engine, state: State) -> bool:
        use = await self._buckets.last_use.get(state.submission_id)
        return state.due is not None or (use is not None and use.asked_at > engine.last_use)

    async def wake(self, engine: Engine) -> Engine | None:
        """It then waits for room like any other."""

        def wake(old: Engine) -> Engine:
            if old.phase != "asleep":
                return old
            return old.with_(phase="awake", since=time.time(), started_at=None, ready_at=None)

        if woken := await self._buckets.engines.update(engine.engine_id, wake):
            for name in woken.user_ids:
                await self._routes.follow(woken, name)
                log_of(name).info("The engine wakes")
        return woken

    async def _needed(self, awake: list[State], compared: set[str]) -> set[str]:
        """The submissions whose engines never sleep."""
        aliases = await self._buckets.aliases.targets()
        scorers = {aliases.get(name, name) for state in awake for name in scorers_for(state, self._settings)}
        heirs = {state.submission_id for state in awake if state.wants("promote")} - compared
        settled = {name for name in heirs if (own := await self._buckets.overrides.get(name)) and own.alias_settled}
        return {*await guarded_models(self._buckets), *scorers, *(heirs - settled)}

    async def _tend(self, engine: Engine, ledger: Ledger, is_wanted: bool) -> None:
        key = (engine.engine_id, engine.since, len(engine.users))
        is_held = engine.phase == "stopping" or ledger.find(engine.engine_id) is not None
        if not (is_wanted or is_held) and key in self._checked:
            return
        self._checked[key], members = True, await self._membership.live_members(engine)
        if not members:
            return
        lead, seen = members[0].state, await self._runtime.observe(engine.engine_id, 1)
        if engine.phase == "asleep" and (is_wanted or any(member.state.due for member in members)):
            await self.wake(engine)
        elif is_held or seen.intact:
            # A worker that had stalled may have reserved memory for it, or started it, since it fell asleep.
            await self._buckets.engines.update(
                engine.engine_id, lambda old: old.with_(phase="stopping") if old == engine else old
            )
        else:
            await self._show_asleep(engine)
            return
        if not await self._buckets.claims.is_held(due_step(lead), lead.submission_id):
            await self._events.wake(due_step(lead), lead.submission_id)

    def _choose(
        self,
        engines: list[Engine],
        ledger: Ledger,
        situations: list[Situation],
        uses: Mapping[str, LastUse],
        needed: Collection[str],
        evaluated: Collection[str],
    ) -> dict[str, str]:
        settings, now = self._settings, time.time()
        live: dict[str, list[State]] = {}
        for situation in situations:
            live.setdefault(situation.engine.engine_id, []).append(situation.state)
        leads = [one for one in situations if one.is_lead]
        idle = [
            found
            for one in leads
            if (found := idleness(one.engine, live[one.engine.engine_id], uses, needed, now, evaluated))
        ]
        known = now - self._upgraded_at
        idle = [Idle(name, min(seconds, known), min(quiet, known)) for name, seconds, quiet in idle]
        timed_out = [
            one.engine_id for one in idle if settings.idle_timeout and one.quiet_seconds >= settings.idle_timeout
        ]
        evictable = [one for one in idle if one.seconds >= settings.evict_after and one.engine_id not in timed_out]
        unscheduled = [one.engine.engine_id for one in leads if one.seen.waiting]
        going = [one for one in engines if one.phase in ("stopping", "condemned") or one.engine_id in timed_out]
        just_gone = [one for one in engines if one.phase == "asleep" and now < one.since + _SCHEDULING]
        evicted = self._evicted(ledger, evictable, unscheduled, going, just_gone)
        return dict.fromkeys(timed_out, "because it is idle") | dict.fromkeys(evicted, "to make room for another")

    def _evicted(
        self, ledger: Ledger, idle: list[Idle], unscheduled: list[str], going: list[Engine], just_gone: list[Engine]
    ) -> list[str]:
        hardware, limit, protected = self._capacity.hardware, self._settings.overtake_limit, self._capacity.protected
        if hardware.nodes:
            return to_free_nodes(ledger, idle, unscheduled, map(self._node_of, [*going, *just_gone]))
        stopping = [engine.engine_id for engine in going]
        return to_make_room(
            ledger, idle, stopping, lambda rest: placement.admit(rest, hardware, time.time(), limit, protected)
        )

    def _node_of(self, engine: Engine) -> str | None:
        try:
            return engine.setup.fit(self._capacity.hardware).hardware.name
        except SubmissionError:
            return None

    async def _begin(self, seen: Engine, last_use: float, reason: str) -> None:
        now = time.time()

        def begin(old: Engine) -> Engine:
            # Whoever has joined since the plan was made needs the engine.
            if (old.phase, old.since, old.user_ids) != ("awake", seen.since, seen.user_ids):
                return old
            return old.with_(phase="stopping", since=now, answered=[], last_use=last_use)

        engine = await self._buckets.engines.update(seen.engine_id, begin)
        if engine and engine.since == now:
            for name in engine.user_ids:
                log_of(name).info(f"The engine goes to sleep, {reason}")
            await self._tend(engine, Ledger(), is_wanted=False)

    async def _show_asleep(self, engine: Engine) -> None:
        for name in engine.user_ids:
            await self._routes.follow(engine, name)
            await self._routes.record(name, Condition(ready=0))


def _last_use(engine: Engine, uses: Mapping[str, LastUse]) -> float:
    return max(uses.get(name, LastUse()).asked_at for name in engine.user_ids)
