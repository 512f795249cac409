"""Keeps the row of an evaluation or a measurement up to date, at most twice a second."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from modelyard.broker.connection import BrokerError
from modelyard.domain.evaluations.evaluation import EvaluationProgress
from modelyard.system.cancellation import cancel_until_done

_INTERVAL = 0.5


class Progress:
    def __init__(self, update: Callable[..., Awaitable[object]], written: EvaluationProgress, total: int = 0) -> None:
        """`update` changes fields of the row."""
        self._update = update
        self._written = written
        self.total = total
        self._round = 0, 0
        self._steps = self._planned = 0
        self.doing = ""
        self.waits: dict[str, str] = {}
        """By engine: why requests to it are held back."""

    def begin_round(self, examples: int, steps: int) -> None:
        self._round, self._planned, self._steps = (self._round[1], examples), steps, 0

    def advance(self, steps: int = 1) -> None:
        self._steps += steps

    @asynccontextmanager
    async def reported(self) -> AsyncIterator[None]:
        async def report() -> None:
            while True:
                await asyncio.sleep(_INTERVAL)
                with suppress(BrokerError):
                    await self.save()

        reporting = asyncio.create_task(report())
        try:
            yield
        finally:
            await cancel_until_done(reporting, 0.1)

    async def save(self, **fields: object) -> None:
        start, end = self._round
        done = start + (end - start) * min(self._steps, self._planned) // self._planned if self._planned else end
        # After a crash it reads the stored rounds again, which is no step back.
        done, detail = max(done, self._written.done), next(iter(self.waits.values()), self.doing)
        progress = EvaluationProgress(detail=detail, done=done, total=self.total)
        if fields or progress != self._written:
            await self._update(progress=progress, **fields)
            self._written = progress
