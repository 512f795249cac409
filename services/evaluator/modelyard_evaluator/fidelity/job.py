"""A measurement of fidelity as a job of the worker loop. Its row takes the place of the submission's events."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.measurements import Measurements
from modelyard.broker.connection import Broker
from modelyard.domain.evaluations.fidelity import Fidelity, Measurement
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.state import StageName
from modelyard.errors import ModelyardError, with_hint
from modelyard.system import metrics
from modelyard.workers.logs import log_of
from modelyard.workers.target import Need, Target
from modelyard_evaluator.fidelity.twins import Twins


@dataclass(frozen=True)
class FidelityStage:
    name: StageName
    measurements: Measurements
    twins: Twins
    run: Callable[[Measurement], Awaitable[Fidelity]]
    slots: int
    gives_up: bool = True
    needs_readiness: bool = True

    def target(self, broker: Broker, key: str) -> Target[Fidelity | Problem]:
        return _Job(self, broker, key)


class _Job:
    def __init__(self, stage: FidelityStage, broker: Broker, submission_id: str) -> None:
        self._stage = stage
        self._journal = broker.journal
        self._id = submission_id
        self._row: Measurement | None = None
        self._running: Measurement | None = None
        self.log = log_of(submission_id)
        self.changes = f"$KV.{catalog.FIDELITY.name}.{submission_id}"

    async def need(self) -> Need:
        if await self.is_wanted():
            return "wanted"
        await self._release_twin()
        return "over"

    async def is_wanted(self) -> bool:
        self._row = row = await self._stage.measurements.get(self._id)
        return row is not None and row.is_open and row.created == (self._running or row).created

    def run(self, held: AsyncExitStack) -> Awaitable[Fidelity]:
        assert self._row is not None
        self._running = self._row
        held.push_async_callback(self._release_twin)
        return self._stage.run(self._row)

    def given_up(self, error: ModelyardError) -> Problem:
        return Problem.of(error)

    async def record(self, outcome: Fidelity | Problem) -> None:
        assert self._row is not None
        if isinstance(outcome, Problem):
            self.log.warning(f"No fidelity. {with_hint(outcome.message, outcome.hint)}", code=outcome.code)
            metrics.FAILURES.labels(self._stage.name, outcome.code).inc()
        else:
            self.log.info(f"Fidelity on {outcome.tokens:,} tokens of the dataset {outcome.dataset}. {outcome.summary}")
        # Whoever sees the end finds the log complete.
        await self._journal.flush()
        if isinstance(outcome, Problem):
            await self._stage.measurements.end(self._row, "failed", error=outcome)
        else:
            await self._stage.measurements.end(self._row, "done", fidelity=outcome)

    async def announce_wait(self, reason: str) -> None:
        if await self.is_wanted() and self._row and self._row.progress.detail != reason:
            self.log.warning(reason)
            progress = self._row.progress.model_copy(update={"detail": reason})
            await self._stage.measurements.update(self._row, progress=progress)

    async def _release_twin(self) -> None:
        """Of a measurement that has failed or was cancelled. The reaper would come to it only with its next sweep."""
        if (row := await self._stage.measurements.get(self._id)) and row.twin and not row.is_open:
            await self._stage.twins.release(row.twin)
