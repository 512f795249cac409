"""Wakes sleeping models one at a time while votes come in, so that they are still rated and retired."""

import time

from fastapi import Request

from modelyard.broker.buckets.bucket import Bucket
from modelyard.broker.buckets.rows import LastUse
from modelyard.inference.models import ServedModels
from modelyard_gateway.arena.pairing import Pairing

# A model that cannot wake holds up the others only for this long.
_PATIENCE = 1800


class Rotation:
    def __init__(self, pairing: Pairing, last_use: Bucket[LastUse], models: ServedModels) -> None:
        self._pairing = pairing
        self._last_use = last_use
        self._models = models
        self._has_votes = False

    def note_vote(self) -> None:
        self._has_votes = True

    async def advance(self) -> None:
        """Wakes the sleeper that was used longest ago, unless another is on its way."""
        if not self._has_votes:
            return
        self._has_votes = False
        sleep = {name: (await self._models.routing.endpoints(name)).sleep for name in await self._pairing.contenders()}
        uses = {name: await self._last_use.get(name) or LastUse() for name, phase in sleep.items() if phase}
        if any(sleep[name] == "waking" and time.time() < use.at + _PATIENCE for name, use in uses.items()):
            return
        if asleep := [name for name in uses if sleep[name] == "asleep"]:
            await self._models.waking.ask_to_wake(
                min(asleep, key=lambda name: max(uses[name].at, uses[name].in_battle_at))
            )


def rotation_of(request: Request) -> Rotation:
    rotation: Rotation = request.app.state.rotation
    return rotation
