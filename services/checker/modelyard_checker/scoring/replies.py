"""Collects the model's replies to the scoring conversations, as a user would get them."""

import asyncio
import time

from modelyard.domain.chat.messages import Chat
from modelyard.inference.models import ServedModels
from modelyard.workers.stage import Job
from modelyard_checker.scoring.conversations import CONVERSATIONS

_AT_ONCE = 8


class Replies:
    """Keeps the replies so far, so that a retry asks only for the missing ones."""

    def __init__(self, models: ServedModels, job: Job, seconds: float, timeout: float) -> None:
        self._models = models
        self._job = job
        self._seconds = seconds
        self._timeout = timeout
        self._texts: dict[int, str] = {}

    async def collect(self) -> list[tuple[Chat, str]]:
        """Ask until the time is spent. Requests in flight finish, because cancelling would favour short replies."""
        started = time.monotonic()
        unasked = iter([number for number in range(len(CONVERSATIONS)) if number not in self._texts])

        async def ask() -> None:
            for number in unasked:
                reply = await self._models.reply(self._job.state, CONVERSATIONS[number], self._timeout)
                self._texts[number] = reply.model_output
                self._report()
                if time.monotonic() - started > self._seconds:
                    return

        self._report()
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_AT_ONCE):
                    group.create_task(ask())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._seconds -= time.monotonic() - started
        return [(CONVERSATIONS[number], text) for number, text in sorted(self._texts.items())]

    def _report(self) -> None:
        self._job.report("scoring", "", len(self._texts), len(CONVERSATIONS), "requests")
