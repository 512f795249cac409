"""Tells the deployer which models are in use, and holds the chats of a sleeping model until it has woken."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Literal

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.rows import Endpoints, LastUse
from modelyard.broker.connection import Broker, BrokerError
from modelyard.inference.engine_client import EngineError
from modelyard.inference.routing_cache import RoutingCache

MOST_WAITING = 64
"""Chats that wait for one engine, on each gateway."""
_RETRY_AFTER = 10
_POLL = 0.1
_ASK_AGAIN = 2.0

_Use = Literal["at", "in_battle_at", "in_evaluation_at"]
"""The field of `LastUse` in which a request is noted."""
_USE: ContextVar[_Use] = ContextVar("use", default="at")


def in_battle() -> AbstractContextManager[None]:
    """Requests that are made in here do not keep an engine from making room for another."""
    return _noted_as("in_battle_at")


def in_evaluation() -> AbstractContextManager[None]:
    """Requests that are made in here wake an engine and keep it awake, but do not count as live chats."""
    return _noted_as("in_evaluation_at")


@contextmanager
def _noted_as(use: _Use) -> Iterator[None]:
    token = _USE.set(use)
    try:
        yield
    finally:
        _USE.reset(token)


class Waking:
    def __init__(self, broker: Broker, routing: RoutingCache) -> None:
        self._events = broker.events
        self._last_use = broker.bucket(catalog.LAST_USE)
        self._routing = routing
        self._in_use: Counter[tuple[str, _Use]] = Counter()
        self._used: dict[tuple[str, _Use], float] = {}
        self._waiting: Counter[str] = Counter()
        self._asked_at: dict[str, float] = {}

    @contextmanager
    def using(self, submission_id: str) -> Iterator[None]:
        use = (submission_id, _USE.get())
        self._in_use[use] += 1
        try:
            yield
        finally:
            self._used[use] = time.time()
            self._in_use[use] -= 1
            if not self._in_use[use]:
                del self._in_use[use]

    async def write_uses(self) -> None:
        """For a periodic loop, so that no chat waits for NATS."""
        uses, self._used = self._used | dict.fromkeys(self._in_use, time.time()), {}
        await asyncio.gather(*(self._write(name, use, at) for (name, use), at in uses.items()))

    async def ask_to_wake(self, submission_id: str) -> None:
        await self._write(submission_id, "at" if _USE.get() == "in_battle_at" else _USE.get(), time.time())
        await self._events.wake("restore", submission_id)

    async def endpoints(self, submission_id: str, timeout: float) -> Endpoints:
        """If the model sleeps, this wakes it and waits."""
        found = await self._routing.endpoints(submission_id)
        if found.urls or not found.sleep:
            return found
        engine_id, deadline = found.engine_id or submission_id, time.monotonic() + timeout
        if self._waiting[engine_id] >= MOST_WAITING:
            raise _still_waking(f"The model is waking, and {MOST_WAITING} chats are waiting for it already.")
        self._waiting[engine_id] += 1
        try:
            while found.sleep and not found.urls:
                if (
                    found.sleep == "asleep"
                    and time.monotonic() > self._asked_at.get(submission_id, -_ASK_AGAIN) + _ASK_AGAIN
                ):
                    self._asked_at[submission_id] = time.monotonic()
                    with suppress(BrokerError):
                        await self.ask_to_wake(submission_id)
                if time.monotonic() >= deadline:
                    raise _still_waking(f"The model was asleep, and has not woken within {timeout:g} s.")
                await asyncio.sleep(_POLL)
                found = await self._routing.endpoints(submission_id)
            return found
        finally:
            self._waiting[engine_id] -= 1
            if not self._waiting[engine_id]:
                del self._waiting[engine_id]
            self._asked_at.pop(submission_id, None)

    async def _write(self, submission_id: str, field: _Use, at: float) -> None:
        is_new = False

        def later(old: LastUse | None) -> LastUse:
            nonlocal is_new
            is_new, old = old is None, old or LastUse()
            return old.model_copy(update={field: max(at, getattr(old, field))})

        await self._last_use.change(submission_id, later)
        # The reaper may have cleaned up since the chat ended.
        if is_new and (await self._events.state(submission_id)).ended:
            await self._last_use.delete(submission_id)


def _still_waking(message: str) -> EngineError:
    error = EngineError("engine_waking", message, "Try again. The model's record says what its engine is waiting for.")
    error.retry_after = _RETRY_AFTER
    return error
