"""Puts each submission on an engine, and knows an engine's users."""

import asyncio
import time
from collections.abc import Iterable
from typing import NamedTuple

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.buckets.rows import older_services
from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.engines.engine import Engine, Setup, User
from modelyard.domain.engines.ledger import Ledger
from modelyard.domain.engines.sizing import Hardware
from modelyard.domain.submissions.events import Deployed, Submitted, Uploaded
from modelyard.domain.submissions.overrides import Overrides, wanted_replicas
from modelyard.domain.submissions.state import State
from modelyard.runtimes.runtime import Crash
from modelyard_deployer import placement
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.protection import guarded_models
from modelyard_deployer.sharing.rules import Newcomer, choose_engine, joined, may_join

_CRASH_WINDOW = 3600


class Member(NamedTuple):
    state: State
    overrides: Overrides

    @property
    def replicas(self) -> int:
        return wanted_replicas(self.state.require(Submitted), self.overrides)


class Membership:
    def __init__(self, events: EventLog, buckets: Buckets) -> None:
        self._events = events
        self._buckets = buckets
        self._engines = buckets.engines

    async def engine_of(self, state: State) -> Engine | None:
        name, deployed = state.submission_id, state.get(Deployed)
        endpoints = await self._buckets.endpoints.get(name)
        likely = await self._engines.get(
            (endpoints and endpoints.engine_id) or (deployed and deployed.engine_id) or name
        )
        if likely and likely.user(name):
            return likely
        return next((engine for engine in await self._engines.all() if engine.user(name)), None)

    async def lead_of(self, engine: Engine) -> State | None:
        """The first live user. Its stages start and stop the engine, and the others wait for that."""
        for name in engine.user_ids:
            if _is_live(state := await self._events.state(name)):
                return state
        return None

    async def live_members(self, engine: Engine) -> list[Member]:
        """The lead comes first."""

        async def member(name: str) -> Member:
            return Member(await self._events.state(name), await self._buckets.overrides.get(name) or Overrides())

        members = await asyncio.gather(*map(member, engine.user_ids))
        return [one for one in members if _is_live(one.state)]

    async def join(self, member: Member, hardware: Hardware) -> Engine:
        """Joins an engine, or else creates one."""
        state, new = member.state, _newcomer(member.state)
        own = (await self._buckets.ledger.get(SINGLE_ROW) or Ledger()).find(state.submission_id)
        if state.has_engine or (own and not own.awaits_scorer) or await self.is_upgrading():
            return await self.adopt(state)
        setup = Setup.with_room(state.require(Submitted), state.require(Uploaded), hardware)
        placement.require_possible(setup.fit(hardware), member.replicas)
        # Without the lock, recipes that arrive together would each start an engine.
        async with self._buckets.locks.held(f"engines/{setup.artifact.address}"):
            guarded = await guarded_models(self._buckets)

            def enter(old: Engine) -> Engine:
                is_new = not old.user(state.submission_id)
                return joined(old, new) if is_new and may_join(old, new, guarded, hardware) else old

            engines = [engine for engine in await self._engines.all() if engine.setup.artifact == setup.artifact]
            if earlier := next((engine for engine in engines if engine.user(state.submission_id)), None):
                return earlier
            while chosen := choose_engine(engines, new, guarded, hardware):
                engines.remove(chosen)
                # An engine that has never answered, and whose users have all ended, is probably why they did.
                if chosen.ready_at or await self.lead_of(chosen):
                    engine = await self._engines.update(chosen.engine_id, enter)
                    if engine and engine.user(state.submission_id):
                        return engine
            return await self._engines.create(_engine_for(new, setup))

    async def adopt(self, state: State) -> Engine:
        """Gives a row to an engine that may be running already, under the submission's id and with no room."""
        new, endpoints = _newcomer(state), await self._buckets.endpoints.get(state.submission_id)
        urls = endpoints.urls if endpoints else []
        adopted = _engine_for(new, new.needs).with_(
            is_adopted=True, answered=urls, ready_at=time.time() if urls else None
        )
        return await self._engines.create(adopted)

    async def is_upgrading(self) -> bool:
        """Older processes take every engine to belong to one submission, and to be awake."""
        return bool(older_services((await self._buckets.workers.items()).values(), 2))

    async def step_back(self, engine_id: str, submission_id: str) -> None:
        """Lets another user lead, so that this one's retries do not delay a restart of the engine."""
        await self._engines.update(
            engine_id,
            lambda old: old.with_(users=sorted(old.users, key=lambda user: user.submission_id == submission_id)),
        )

    async def count_crashes(self, engine_id: str, submission_id: str, crashes: Iterable[Crash]) -> int:
        """The crashes of the last hour that count against this user. A crash that is seen several times counts once."""
        since, seen = time.time() - _CRASH_WINDOW, {crash.at for crash in crashes}

        def count(user: User) -> User:
            recent = sorted(moment for moment in {*user.crashes, *seen} if moment > since)
            return user.model_copy(update={"crashes": recent}) if user.submission_id == submission_id else user

        engine = await self._engines.update(engine_id, lambda old: old.with_(users=list(map(count, old.users))))
        user = engine and engine.user(submission_id)
        return len(user.crashes) if user else len(seen)


def _is_live(state: State) -> bool:
    return bool(state.live and state.get(Submitted) and state.get(Uploaded))


def _newcomer(state: State) -> Newcomer:
    asked, uploaded = state.require(Submitted), state.require(Uploaded)
    adapter = uploaded.adapter.name if uploaded.adapter else None
    user = User(submission_id=state.submission_id, owner=asked.developer_uid, adapter=adapter)
    return Newcomer(user, Setup.exactly(asked, uploaded), state.is_private, asked.dedicated, asked.alias)


def _engine_for(new: Newcomer, setup: Setup) -> Engine:
    empty = Engine(
        engine_id=new.user.submission_id, setup=setup, users=[], is_dedicated=new.is_dedicated, since=time.time()
    )
    return joined(empty, new)
