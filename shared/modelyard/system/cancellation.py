"""Ends work from outside: by cancelling a task until it has ended, or by raising an error in it."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")


async def cancel_until_done(task: asyncio.Future[Any], every: float) -> None:
    """Python 3.11's `wait_for`, which nats-py uses, drops a cancellation that arrives together with its result."""
    while task.cancel():
        await asyncio.wait([task], timeout=every)


class Interruptible:
    """Runs the steps of one piece of work. Another task can make the current step, or the next, raise an error."""

    def __init__(self) -> None:
        self._error: Exception | None = None
        self._steps: list[asyncio.Timeout] = []

    def interrupt(self, error: Exception) -> None:
        self._error = error
        for step in self._steps:
            if not step.expired():
                step.reschedule(0)

    async def run(self, work: Awaitable[T], timeout: float | None = None) -> T:
        try:
            async with asyncio.timeout(0 if self._error else timeout) as step:
                self._steps.append(step)
                try:
                    return await work
                finally:
                    self._steps.remove(step)
        except TimeoutError:
            if self._error:
                raise self._error from None
            raise
