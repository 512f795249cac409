"""Choosing two models for a battle."""

import random
import time

from modelyard.broker.connection import Broker
from modelyard.broker.projection.database import Projection
from modelyard.domain.arena.pairing import choose_pair
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.state import State
from modelyard.inference.routing_cache import Directory
from modelyard_gateway.http.errors import Refusal

_KEPT_SECONDS = 1.0
# A model that cannot answer gains no battles, so it would stay the least certain and spoil most of them.
_BENCH_SECONDS = 60


class Pairing:
    def __init__(self, broker: Broker, projection: Projection, directory: Directory) -> None:
        self._broker = broker
        self._projection = projection
        self._directory = directory
        self._chance = random.SystemRandom()
        self._doubts: dict[str, float | None] = {}
        self._read_at = -_KEPT_SECONDS
        self._benched_until: dict[str, float] = {}

    async def contenders(self) -> dict[str, float | None]:
        """With the doubt about each one's rating."""
        if len(self._doubts) < 2 or time.monotonic() > self._read_at + _KEPT_SECONDS:
            await self._read()
        return dict(self._doubts)

    async def pair(self) -> tuple[State, State]:
        doubts, now = await self.contenders(), time.monotonic()
        self._benched_until = {name: until for name, until in self._benched_until.items() if until > now}
        while len(doubts) >= 2:
            rested = {name: doubt for name, doubt in doubts.items() if name not in self._benched_until}
            names = choose_pair(rested if len(rested) >= 2 else doubts, self._chance)
            left, right = [await self._directory.state(name) for name in names]
            if not (gone := [state for state in (left, right) if not await self._is_serving(state)]):
                return left, right
            for state in gone:
                del doubts[state.submission_id]
        hint = "Submit another chat model, or wait until one is measured."
        raise Refusal("too_few_models", "A battle takes two chat models that are serving.", hint)

    def bench(self, state: State) -> None:
        self._benched_until[state.submission_id] = time.monotonic() + _BENCH_SECONDS

    async def _is_serving(self, state: State) -> bool:
        return state.live and bool(await self._directory.urls(state.submission_id))

    async def _read(self) -> None:
        self._read_at = time.monotonic()
        await self._projection.catch_up()
        standings = await self._broker.ratings.standings()
        self._doubts = {
            state.submission_id: standing.doubt if (standing := standings.get(state.submission_id)) else None
            for state in self._projection.live()
            if state.due is None and state.require(Uploaded).kind == "chat"
        }
