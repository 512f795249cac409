"""Caches states, aliases and endpoints for the chat path, which cannot afford a dozen NATS reads for each request."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from cachetools import TTLCache
from nats.aio.msg import Msg

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.aliases import Aliases
from modelyard.broker.buckets.rows import Endpoints
from modelyard.broker.connection import Broker
from modelyard.domain.submissions.ids import is_valid_id
from modelyard.domain.submissions.state import State, fold
from modelyard.inference.last_known import LastKnown, Name

T = TypeVar("T")
_CHANGES = ("modelyard.*.*", f"$KV.{catalog.ENDPOINTS.name}.*", f"$KV.{catalog.ALIASES.name}.*")
# The longest that a value stays stale after a missed notification.
_KEPT_SECONDS = 1.0
# A notification comes when a write is sent, not when it is stored, so a read soon after may get the old value.
_SETTLING_SECONDS = 0.5
_MOST_NAMES = 4096


class _CachedRead(NamedTuple):
    at: float
    result: asyncio.Future[Any]


class RoutingCache:
    def __init__(self, broker: Broker) -> None:
        self._events = broker.events
        self._aliases = Aliases(broker.bucket(catalog.ALIASES), broker.events)
        self._endpoints = broker.bucket(catalog.ENDPOINTS)
        self.last_known = LastKnown(broker.client)
        self._reads: TTLCache[tuple[str, str], _CachedRead] = TTLCache(_MOST_NAMES, _KEPT_SECONDS)
        self._changed: TTLCache[str, float] = TTLCache(math.inf, _SETTLING_SECONDS + _KEPT_SECONDS)

    @classmethod
    async def open(cls, broker: Broker) -> "RoutingCache":
        routing = cls(broker)
        for subject in _CHANGES:
            await broker.client.subscribe(subject, cb=routing._on_change)
        return routing

    async def state(self, name: str) -> State:
        """The state of the submission with this id, or else with this alias."""
        if not is_valid_id(name):
            # Not cached: an invalid name can be of any length.
            return await self._events.state(name)
        state = await self._read("state", name, self._events.state)
        target = None if state.exists else await self._read("alias", name, self._aliases.target)
        return await self._read("state", target, self._events.state) if target else state

    async def endpoints(self, submission_id: str) -> Endpoints:
        return await self._read("endpoints", submission_id, self._endpoints.get) or Endpoints(urls=[])

    async def urls(self, submission_id: str) -> list[str]:
        return (await self.endpoints(submission_id)).urls

    async def all_routes(self, live: list[State]) -> dict[Name, object]:
        """Everything that a chat with one of these submissions reads, for `last_known`."""
        aliases, endpoints = await self._aliases.targets(), await self._endpoints.items()
        return {
            **{("state", name): fold(name, []) for name in aliases},
            **{("alias", name): target for name, target in aliases.items()},
            **{("state", state.submission_id): state for state in live},
            **{("endpoints", name): row for name, row in endpoints.items()},
        }

    async def _read(self, what: str, name: str, read: Callable[[str], Awaitable[T]]) -> T:
        def shared_read() -> asyncio.Future[T]:
            cached = self._reads.get((what, name))
            if cached is None or cached.at < self._changed.get(name, -math.inf) + _SETTLING_SECONDS:
                cached = self._reads[what, name] = _CachedRead(time.monotonic(), asyncio.ensure_future(read(name)))
            return cached.result

        return await self.last_known.read((what, name), shared_read)

    async def _on_change(self, message: Msg) -> None:
        self._changed[message.subject.rpartition(".")[2]] = time.monotonic()
