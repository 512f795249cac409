"""The model's replies to the set, as a user would get them."""

import asyncio
import time

from modelyard.domain.chat.messages import Chat
from modelyard.inference.models import ServedModels
from modelyard.workers.stage import Job
from modelyard_checker.scoring.conversations import CONVERSATIONS

_AT_ONCE = 8


class Replies:
    """Keeps what it has, so that a second try asks only for the rest."""

    def __init__(self, models: ServedModels, job: Job, seconds: float, timeout: float) -> None:
        self._models = models
        self._job = job
        self._seconds = seconds
        self._timeout = timeout
        self._texts: dict[int, str] = {}

    async def collect(self) -> list[tuple[Chat, str]]:
        """The first few are always asked. What is under way is awaited: cutting it off would favour short replies."""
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
