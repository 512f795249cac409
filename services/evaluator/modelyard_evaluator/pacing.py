"""How many requests an engine gets at once: enough to fill its batch, and only a few while it has live chats."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from modelyard.broker.buckets.rows import last_chat
from modelyard.domain.engines.sizing import batch_size
from modelyard.domain.submissions.events import Deployed
from modelyard.domain.submissions.state import State
from modelyard.inference.routing_cache import RoutingCache
from modelyard_evaluator.buckets import Buckets

QUIET = 10.0
"""Seconds after the last live chat for which an evaluation goes on yielding."""
# In candidates. Not none, because a model in production may never be without chats.
_BESIDE_CHATS = 2
_CLUSTER_BATCH = 256
_BUILTIN_BATCH = 64
# A few wait in the engine, to take each place as it frees. A live chat would have to queue behind any more.
_SPARE = 1.25
_LOOK_INTERVAL = 0.5


class Pacer:
    """For one engine, and all evaluations of this process. Requests start in their order of arrival."""

    def __init__(self, engine_id: str, routing: RoutingCache, buckets: Buckets) -> None:
        self._engine_id = engine_id
        self._routing = routing
        self._buckets = buckets
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()
        self._in_flight = self._limit = 0
        self._next_look = 0.0
        self.is_yielding = False

    @asynccontextmanager
    async def turn(self, state: State, candidates: int) -> AsyncIterator[None]:
        async with self._queue:
            while True:
                if time.monotonic() >= self._next_look:
                    await self._look(state)
                if not self._in_flight or self._in_flight + candidates <= self._limit:
                    break
                self._freed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_INTERVAL):
                        await self._freed.wait()
            self._in_flight += candidates
        try:
            yield
        finally:
            self._in_flight -= candidates
            self._freed.set()

    async def _look(self, state: State) -> None:
        engine, deployed = await self._buckets.engines.get(self._engine_id), state.require(Deployed)
        users = engine.user_ids if engine else [state.submission_id]
        self.is_yielding = any(await asyncio.gather(*map(self._has_chats, users)))
        if deployed.engine == "builtin":
            batch = _BUILTIN_BATCH
        elif deployed.runtime == "process":
            batch = batch_size(engine.setup.params.best_of if engine else 1)
        else:
            batch = _CLUSTER_BATCH
        replicas = max(len(await self._routing.urls(state.submission_id)), 1)
        self._limit = replicas * (_BESIDE_CHATS if self.is_yielding else round(batch * _SPARE))
        self._next_look = time.monotonic() + _LOOK_INTERVAL

    async def _has_chats(self, name: str) -> bool:
        use, since = await self._buckets.last_use.get(name), time.time() - QUIET
        if use is None or max(use.at, use.in_battle_at) < since:
            return False
        return max(last_chat(use, await self._routing.state(name)), use.in_battle_at) >= since
