"""Choosing two models for a battle."""

import random
import time

from fastapi import Request

from modelyard.broker.buckets.ratings import Ratings
from modelyard.broker.projection.database import Projection
from modelyard.domain.arena.pairing import choose_pair
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.state import State
from modelyard.inference.routing_cache import RoutingCache
from modelyard_gateway.http.errors import Refusal

_KEPT_SECONDS = 1.0
# A model that cannot answer gains no battles, so it would stay the least certain and spoil most of them.
_EXCLUDED_SECONDS = 60


class Pairing:
    def __init__(self, ratings: Ratings, projection: Projection, routing: RoutingCache) -> None:
        self._ratings = ratings
        self._projection = projection
        self._routing = routing
        self._chance = random.SystemRandom()
        self._standard_errors: dict[str, float | None] = {}
        self._read_at = -_KEPT_SECONDS
        self._excluded_until: dict[str, float] = {}

    async def contenders(self) -> dict[str, float | None]:
        """The models that can battle, each with the standard error of its rating."""
        if len(self._standard_errors) < 2 or time.monotonic() > self._read_at + _KEPT_SECONDS:
            await self._read()
        return dict(self._standard_errors)

    async def pair(self) -> tuple[State, State]:
        """Two that are awake, or else as few sleepers as it takes, which the battle then wakes."""
        contenders, now = await self.contenders(), time.monotonic()
        routes = {name: await self._routing.endpoints(name) for name in contenders}
        sleepers = sorted(
            (name for name, row in routes.items() if row.sleep), key=lambda name: routes[name].sleep != "waking"
        )
        lacking = max(2 - sum(bool(row.urls) for row in routes.values()), 0)
        standard_errors = {name: error for name, error in contenders.items() if name not in sleepers[lacking:]}
        self._excluded_until = {name: until for name, until in self._excluded_until.items() if until > now}
        while len(standard_errors) >= 2:
            eligible = {
                name: standard_error
                for name, standard_error in standard_errors.items()
                if name not in self._excluded_until
            }
            names = choose_pair(eligible if len(eligible) >= 2 else standard_errors, self._chance)
            left, right = [await self._routing.state(name) for name in names]
            if not (gone := [state for state in (left, right) if not await self._is_serving(state)]):
                return left, right
            for state in gone:
                del standard_errors[state.submission_id]
        hint = "Submit another chat model, or wait until one is measured."
        raise Refusal("too_few_models", "A battle needs two chat models that are serving.", hint)

    def exclude(self, state: State) -> None:
        self._excluded_until[state.submission_id] = time.monotonic() + _EXCLUDED_SECONDS

    async def _is_serving(self, state: State) -> bool:
        endpoints = await self._routing.endpoints(state.submission_id)
        return state.live and bool(endpoints.urls or endpoints.sleep)

    async def _read(self) -> None:
        self._read_at = time.monotonic()
        await self._projection.catch_up()
        standings = await self._ratings.standings()
        self._standard_errors = {
            state.submission_id: standing.standard_error if (standing := standings.get(state.submission_id)) else None
            for state in self._projection.live()
            if state.due is None and state.require(Uploaded).kind == "chat" and not state.is_temporary
        }


def pairing_of(request: Request) -> Pairing:
    pairing: Pairing = request.app.state.pairing
    return pairing
