"""Taking turns across processes. A dead holder's lock runs out by itself."""

import asyncio
import random
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import nats.errors
from pydantic import BaseModel

from modelyard.broker.buckets.bucket import Bucket
from modelyard.system import clock
from modelyard.system.cancellation import cancel_until_done


class Lock(BaseModel, frozen=True):
    holder: str
    until: float


class DistributedLocks:
    def __init__(self, bucket: Bucket[Lock], lease: float) -> None:
        self._bucket = bucket
        self._lease = lease

    @asynccontextmanager
    async def held(self, name: str) -> AsyncIterator[None]:
        holder = uuid.uuid4().hex
        while not await self._take(name, holder):
            await asyncio.sleep(random.uniform(0.005, 0.05))
        try:
            yield
        finally:
            with suppress(nats.errors.Error):
                await self._bucket.change(name, lambda old: None if old and old.holder == holder else old)

    @asynccontextmanager
    async def kept(self, name: str, holder: str, on_wait: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
        """For longer work: the lock is renewed. A job that is taken over gets it back under the same `holder`."""

        async def renew() -> None:
            while True:
                await asyncio.sleep(self._lease / 4)
                with suppress(nats.errors.Error):
                    await self._take(name, holder)

        while not await self._take(name, holder):
            on_wait()
            await asyncio.sleep(random.uniform(0.02, 0.1))
        renewing = asyncio.create_task(renew())
        try:
            yield
        finally:
            await cancel_until_done(renewing, 0.1)
            with suppress(nats.errors.Error):
                await self._bucket.change(name, lambda old: None if old and old.holder == holder else old)

    async def holder(self, name: str) -> str | None:
        lock = await self._bucket.get(name)
        return lock.holder if lock and lock.until > clock.now() else None

    async def _take(self, name: str, holder: str) -> bool:
        def take(old: Lock | None) -> Lock:
            is_anothers = old and old.holder != holder and old.until > clock.now()
            return old if old and is_anothers else Lock(holder=holder, until=clock.now() + self._lease)

        lock = await self._bucket.change(name, take)
        return lock is not None and lock.holder == holder
