"""The arena service: count new battles, fit the ratings, publish the standings, and retire the models that lost."""

import asyncio

import structlog
from nats.aio.msg import Msg
from nats.errors import MaxPayloadError
from pydantic import TypeAdapter

from modelyard.broker.projection.database import Projection
from modelyard.broker.protection import Protector
from modelyard.broker.rpc.retire import RETIRE_SUBJECT, Retirement, RetireRequest
from modelyard.domain.arena.standings import Standing
from modelyard.domain.submissions.events import Deactivated
from modelyard.workers.logs import log_of
from modelyard.workers.service import Service
from modelyard_arena.battle_counter import BattleCounter
from modelyard_arena.bradley_terry import Fit
from modelyard_arena.buckets import Buckets
from modelyard_arena.retirement import Rules, plan_retirement
from modelyard_arena.retirement_candidates import retirement_candidates
from modelyard_arena.standings import Anchor, standings_of


class Arena:
    """Several arenas may run at once: each computes the same ratings, and a lock lets only one retire models."""

    def __init__(self, service: Service) -> None:
        self._broker, self._buckets, self._settings = service.broker, Buckets(service), service.settings
        self._counter = BattleCounter(self._broker, self._buckets.locks, self._settings)
        self._projection = Projection(self._broker.js, self._settings.home / "projections" / "arena.sqlite")
        self._protector = Protector(self._broker, self._projection, self._settings)
        self._fit: Fit | None = None
        self._standings: dict[str, Standing] = {}
        self._rated_for: object = None
        self._one_at_a_time = asyncio.Lock()
        self._announced: set[str] = set()
        self._warned: set[str] = set()

    async def routine(self) -> None:
        await self.rate()
        if self._settings.retirement == "off":
            return
        is_dry = self._settings.retirement == "dry_run"
        leaving = [one for one in await self.retire(is_dry) if not one.spared_as]
        for one in leaving if is_dry else ():
            if one.submission_id not in self._announced:
                log_of(one.submission_id).info(f"A dry run would retire it. {one.reason}")
        self._announced |= {one.submission_id for one in leaving}

    async def rate(self) -> None:
        async with self._one_at_a_time:
            position = await self._counter.catch_up()
            await self._projection.catch_up()
            tally, live, named = self._counter.tally, set(self._projection.unsettled()), self._settings.anchor_model
            if not (self._fit and self._fit.tally is tally):
                self._fit = await asyncio.to_thread(Fit, tally) if tally.names else None
            anchor = Anchor(
                named and (await self._buckets.aliases.target(named) or named), self._settings.anchor_rating
            )
            unserved = self._projection.never_served(list(tally.names))
            if (asked := (self._fit, anchor, live, unserved)) != self._rated_for:
                if self._fit and anchor.model and anchor.model not in tally.index:
                    self._warn_once(f"The anchor {anchor.model} has no battles, so the mean is anchored instead")
                fit = self._fit
                self._standings = await asyncio.to_thread(standings_of, fit, anchor, live, unserved) if fit else {}
                self._rated_for = asked
            log_end = (await self._broker.battles.extent()).last_seq
            try:
                await self._buckets.ratings.publish(self._standings, position, log_end)
            except MaxPayloadError:
                # Retirement does not need the published standings, so it continues.
                self._warn_once("The standings are too large to publish, so they are stale; raise NATS's max_payload")

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            structlog.get_logger().warning(warning)

    async def retire(self, is_dry: bool) -> list[Retirement]:
        plan = await self._plan()
        if is_dry or all(one.spared_as for one in plan):
            return plan
        async with self._buckets.locks.held("retirement"):
            # Plan again: another arena may have retired models while this one waited for the lock.
            return [one if one.spared_as else await self._retire(one) for one in await self._plan()]

    async def _retire(self, one: Retirement) -> Retirement:
        if reasons := await self._protector.end(one.submission_id, Deactivated(by="arena", reason=one.reason)):
            return one.model_copy(update={"spared_as": reasons[0]})
        log_of(one.submission_id).info(f"Retiring the model. {one.reason}")
        return one

    async def _plan(self) -> list[Retirement]:
        settings = self._settings
        candidates = await retirement_candidates(await self._protector.protections(), self._buckets, settings)
        rules = Rules(settings.keep_top, settings.max_battles, settings.max_lifetime)
        return await asyncio.to_thread(plan_retirement, candidates, self._fit, rules)


async def setup(service: Service) -> None:
    arena = Arena(service)

    async def answer(message: Msg) -> None:
        await arena.rate()
        plan = await arena.retire(RetireRequest.model_validate_json(message.data).dry_run)
        await message.respond(TypeAdapter(list[Retirement]).dump_json(plan))

    await service.broker.client.subscribe(RETIRE_SUBJECT, queue="arena", cb=answer)
    service.every(service.settings.rating_interval, arena.routine)
