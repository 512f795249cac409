"""A stage's slots. A job that will take hours can give its slot back and go on, so that the queue keeps moving."""

import asyncio
from collections.abc import Coroutine
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

# Closing it frees the slot, and lets the subscriber fetch another message.
_held: ContextVar[ExitStack] = ContextVar("held")


def leave_slot() -> None:
    """For a running stage, which must then limit such jobs by itself."""
    _held.get().close()


class Slots:
    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)
        self._jobs: set[asyncio.Task[None]] = set()

    async def run(self, job: Coroutine[Any, Any, None]) -> None:
        """Returns when the job has ended or has left its slot."""
        held, left = ExitStack(), asyncio.Event()
        held.callback(left.set)
        _held.set(held)
        self._jobs.add(task := asyncio.create_task(job))
        task.add_done_callback(self._jobs.discard)
        task.add_done_callback(lambda _: held.close())
        try:
            await left.wait()
        except asyncio.CancelledError:
            task.cancel()
            await asyncio.wait([task])
            raise

    async def take(self) -> None:
        """For the job, which holds the slot from then on."""
        await self._free.acquire()
        _held.get().callback(self._free.release)
