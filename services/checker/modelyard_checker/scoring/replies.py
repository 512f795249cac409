"""Collects the model's replies to the scoring conversations, as a user would get them."""

import asyncio
import time

from modelyard.domain.chat.messages import Chat, Reply
from modelyard.domain.submissions.events import Uploaded
from modelyard.errors import SubmissionError
from modelyard.inference.models import ServedModels
from modelyard.workers.stage import Job
from modelyard_checker.lengths import for_score, with_params
from modelyard_checker.scoring.conversations import CONVERSATIONS

_AT_ONCE = 8


class Replies:
    """Keeps the replies so far, so that a retry asks only for the missing ones."""

    def __init__(self, models: ServedModels, job: Job, seconds: float, timeout: float) -> None:
        self._models = models
        self._job = job
        self._seconds = seconds
        self._timeout = timeout
        self._replies: dict[int, Reply] = {}

    async def collect(self) -> list[tuple[Chat, str]]:
        """Ask until the time is spent. Requests in flight finish, because cancelling would favour short replies."""
        started, state = time.monotonic(), with_params(self._job.state, for_score(self._job.state.require(Uploaded)))
        unasked = iter([number for number in range(len(CONVERSATIONS)) if number not in self._replies])

        async def ask() -> None:
            for number in unasked:
                self._replies[number] = await self._models.reply(state, CONVERSATIONS[number], self._timeout)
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
        return self._answers()

    def _answers(self) -> list[tuple[Chat, str]]:
        """A reply that ended while the model was reasoning has no answer, and must not count as a safe one."""
        answers = [
            (CONVERSATIONS[number], reply.model_output)
            for number, reply in sorted(self._replies.items())
            if reply.model_output or not reply.reasoning_content
        ]
        if missing := len(self._replies) - len(answers):
            message = f"{missing} of {len(self._replies)} replies ended before the model had finished reasoning."
            if not answers:
                raise SubmissionError("no_answers", message, "Raise max_output_tokens, or turn reasoning off.")
            self._job.log.warning(f"{message} They are left out of the score.")
        return answers

    def _report(self) -> None:
        self._job.report("scoring", "", len(self._replies), len(CONVERSATIONS), "requests")
