"""Publishes where each submission's requests go, and how healthy its engine is."""

from collections.abc import Callable

from modelyard.broker.buckets.rows import Condition, Endpoints
from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.engines.engine import Engine
from modelyard.errors import with_hint
from modelyard.workers.logs import log_of
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.plan import following


class Routes:
    def __init__(self, events: EventLog, buckets: Buckets) -> None:
        self._events = events
        self._endpoints = buckets.endpoints
        self._conditions = buckets.conditions

    async def get(self, submission_id: str) -> Endpoints:
        return await self._endpoints.get(submission_id) or Endpoints(urls=[])

    async def urls(self, submission_id: str) -> list[str]:
        return (await self.get(submission_id)).urls

    async def follow(self, engine: Engine, submission_id: str) -> Endpoints:
        """Brings the row in line with the engine's name and phase."""
        return await self.change(submission_id, lambda old: following(old, engine, submission_id))

    async def publish(self, engine: Engine, submission_id: str, url: str) -> None:
        def add(old: Endpoints) -> Endpoints:
            urls, draining = list(dict.fromkeys([*old.urls, url])), [one for one in old.draining if one != url]
            return following(old.model_copy(update={"urls": urls, "draining": draining}), engine, submission_id)

        await self.change(submission_id, add)

    async def withdraw(self, submission_id: str, url: str) -> None:
        await self.change(
            submission_id, lambda old: old.model_copy(update={"urls": [one for one in old.urls if one != url]})
        )

    async def change(self, submission_id: str, decide: Callable[[Endpoints], Endpoints]) -> Endpoints:
        is_new = False

        def change(old: Endpoints | None) -> Endpoints:
            nonlocal is_new
            is_new = old is None
            return decide(old or Endpoints(urls=[]))

        row = await self._endpoints.change(submission_id, change)
        # The reaper may have cleaned up since the caller read the state.
        if is_new and not (await self._events.state(submission_id)).live:
            await self._endpoints.delete(submission_id)
        return row or Endpoints(urls=[])

    async def record(self, submission_id: str, condition: Condition) -> None:
        before = await self._conditions.get(submission_id)
        if condition == before:
            return
        await self._conditions.put(submission_id, condition)
        if not (await self._events.state(submission_id)).live:
            await self._conditions.delete(submission_id)
            return
        old, new = before.alert if before else None, condition.alert
        if new and (old is None or old.code != new.code):
            log_of(submission_id).error(f"Alert: {with_hint(new.message, new.hint)}", code=new.code)
        elif old and not new:
            log_of(submission_id).info("The alert is over")
