"""Ends a model automatically, unless something protects it at that very moment."""

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.aliases import Aliases
from modelyard.broker.buckets.distributed_locks import DistributedLocks
from modelyard.broker.connection import Broker
from modelyard.broker.projection.database import Projection
from modelyard.domain.submissions.events import Deactivated, TeardownRequested
from modelyard.domain.submissions.protection import Protections
from modelyard.settings import Settings

PROTECTION_LOCK = "protection"
"""Held by whoever ends a model automatically, and by whoever gives one a pin, an alias or a user."""


class Protector:
    def __init__(self, broker: Broker, projection: Projection, settings: Settings) -> None:
        self._events = broker.events
        self._aliases = Aliases(broker.bucket(catalog.ALIASES), broker.events)
        self._overrides = broker.bucket(catalog.OVERRIDES)
        self._locks = DistributedLocks(broker.bucket(catalog.LOCKS), settings.lease)
        self._projection = projection
        self._operators_scorers = settings.operators_scorers

    async def protections(self) -> Protections:
        overrides, aliases = await self._overrides.items(), await self._aliases.targets()
        await self._projection.catch_up()
        return Protections(overrides, aliases, self._projection.live(), self._operators_scorers)

    async def end(self, submission_id: str, event: Deactivated | TeardownRequested) -> list[str]:
        """Publishes the event, or else returns what protects the model. A plan made earlier may be out of date."""
        # Most of the reading is done before the lock is taken.
        await self._projection.catch_up()
        async with self._locks.held(PROTECTION_LOCK):
            state = await self._events.state(submission_id)
            reasons = (await self.protections()).of(state) if state.live else []
            if not reasons and not state.ended:
                await self._events.append(submission_id, event)
        return reasons
