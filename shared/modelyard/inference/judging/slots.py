"""The limit on an external judge's calls at once. Each slot is a lock, which other evaluations and workers wait for."""

import asyncio
import random
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from modelyard.broker.buckets.distributed_locks import DistributedLocks


class Slots:
    def __init__(self, locks: DistributedLocks, judge: str, count: int) -> None:
        self._locks = locks
        self._free = asyncio.Queue[str]()
        for number in random.sample(range(count), count):
            self._free.put_nowait(f"judge/{judge}/{number}")

    @asynccontextmanager
    async def one(self) -> AsyncIterator[None]:
        """A task of its own holds the lock, because a call that was cancelled in a write would leave it taken."""
        lock = await self._free.get()
        taken, done = asyncio.Future[None](), asyncio.Event()
        holding = asyncio.create_task(self._hold(lock, taken, done))
        try:
            await asyncio.wait([holding, taken], return_when=asyncio.FIRST_COMPLETED)
            if holding.done():
                holding.result()
            yield
        finally:
            done.set()
            await asyncio.wait([holding])

    async def _hold(self, lock: str, taken: asyncio.Future[None], done: asyncio.Event) -> None:
        def stop_if_unwanted() -> None:
            if done.is_set():
                raise asyncio.CancelledError

        try:
            async with self._locks.kept(lock, uuid.uuid4().hex, stop_if_unwanted):
                taken.set_result(None)
                await done.wait()
        finally:
            self._free.put_nowait(lock)
