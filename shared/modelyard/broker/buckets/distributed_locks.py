"""Taking turns across processes, for work of a moment. A dead holder's lock runs out by itself."""

import asyncio
import random
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import nats.errors
from pydantic import BaseModel

from modelyard.broker.buckets.bucket import Bucket
from modelyard.system import clock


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

        def take(old: Lock | None) -> Lock:
            return old if old and old.until > clock.now() else Lock(holder=holder, until=clock.now() + self._lease)

        while (lock := await self._bucket.change(name, take)) and lock.holder != holder:
            await asyncio.sleep(random.uniform(0.005, 0.05))
        try:
            yield
        finally:
            with suppress(nats.errors.Error):
                await self._bucket.change(name, lambda old: None if old and old.holder == holder else old)
