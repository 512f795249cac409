"""An evaluation as a job of the worker loop. Its row takes the place of a submission's events."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import structlog
from structlog.typing import FilteringBoundLogger

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.evaluations import Evaluations
from modelyard.broker.connection import Broker, BrokerError
from modelyard.domain.evaluations.evaluation import Evaluation, EvaluationProgress, Result
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.state import StageName
from modelyard.errors import ModelyardError, TransientError, with_hint
from modelyard.system import metrics
from modelyard.workers.stage import NotYet
from modelyard.workers.target import Need, Target
from modelyard_evaluator.entrants import Unusable


@contextmanager
def without_quotes(stage: StageName, **about: str) -> Iterator[None]:
    """The text of an unexpected error may quote a conversation, which must not reach NATS."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ModelyardError | BrokerError | NotYet | Unusable | OSError):
            raise
        structlog.get_logger().exception(f"Unexpected error in {stage}", **about)
        hint = "This may be a bug; the service's log has the traceback."
        raise TransientError("internal_error", type(error).__name__, hint) from None


class Finished(NamedTuple):
    result: Result
    requirement_met: bool | None
    progress: EvaluationProgress


@dataclass(frozen=True)
class EvaluationStage:
    name: StageName
    evaluations: Evaluations
    run: Callable[[Evaluation], Awaitable[Finished]]
    slots: int
    gives_up: bool = True
    needs_readiness: bool = True

    def target(self, broker: Broker, key: str) -> Target[Finished | Problem]:
        return _Job(self, key)


class _Job:
    def __init__(self, stage: EvaluationStage, evaluation_id: str) -> None:
        self._stage = stage
        self._id = evaluation_id
        self._row: Evaluation | None = None
        self.log: FilteringBoundLogger = structlog.get_logger(evaluation_id=evaluation_id)
        self.changes = f"$KV.{catalog.EVALUATIONS.name}.{evaluation_id}"

    async def need(self) -> Need:
        return "wanted" if await self.is_wanted() else "over"

    async def is_wanted(self) -> bool:
        self._row = await self._stage.evaluations.get(self._id)
        return self._row is not None and self._row.is_open

    def run(self, held: AsyncExitStack) -> Awaitable[Finished]:
        assert self._row is not None
        return self._stage.run(self._row)

    def given_up(self, error: ModelyardError) -> Problem:
        return Problem.of(error)

    async def record(self, outcome: Finished | Problem) -> None:
        if isinstance(outcome, Problem):
            await self._stage.evaluations.end(self._id, "failed", outcome)
            self.log.error(with_hint(outcome.message, outcome.hint), code=outcome.code)
            metrics.FAILURES.labels(self._stage.name, outcome.code).inc()
        else:
            await self._stage.evaluations.end(self._id, "done", **outcome._asdict())
            self.log.info(outcome.result.conclusion)

    async def announce_wait(self, reason: str) -> None:
        if await self.is_wanted() and self._row and self._row.progress.detail != reason:
            self.log.warning(reason)
            progress = self._row.progress.model_copy(update={"detail": reason})
            await self._stage.evaluations.update(self._id, progress=progress)
