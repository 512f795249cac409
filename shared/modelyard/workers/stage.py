"""A stage of a submission: what a service gives the worker loop, and what the loop gives it back."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Literal

from structlog.typing import FilteringBoundLogger

from modelyard.broker.connection import Broker
from modelyard.broker.streams.journal import Journal
from modelyard.domain.submissions.events import Event, Failed
from modelyard.domain.submissions.record import Activity, Progress
from modelyard.domain.submissions.state import StageName, State, fold
from modelyard.errors import ModelyardError, with_hint
from modelyard.system import metrics
from modelyard.workers.logs import log_of
from modelyard.workers.target import Need, Target


class NotYet(Exception):
    """The job has to let another go first. It frees its slot and comes again shortly, at no cost."""

    def __init__(self, delay: float = 1.0) -> None:
        self.delay = delay


@dataclass(frozen=True)
class Job:
    stage: StageName
    state: State
    journal: Journal
    held: AsyncExitStack = field(default_factory=AsyncExitStack)
    """What the stage keeps until its event has been published."""

    @property
    def submission_id(self) -> str:
        return self.state.submission_id

    @property
    def log(self) -> FilteringBoundLogger:
        """Goes to the service's log and, from `info` up, to the submission's own."""
        return log_of(self.submission_id)

    def report(
        self,
        activity: Activity,
        detail: str = "",
        done: int | None = None,
        total: int | None = None,
        unit: Literal["bytes", "requests"] = "bytes",
    ) -> None:
        """Cheap enough to call for every chunk, from any thread."""
        progress = Progress(
            worker_stage=self.stage, activity=activity, detail=detail, done=done, total=total, unit=unit
        )
        self.journal.report(self.submission_id, progress)


@dataclass(frozen=True)
class Stage:
    name: StageName
    run: Callable[[Job], Awaitable[Event | None]]
    """From a state to the next event, or to None if there is nothing to say yet.

    It must not block the event loop, or the heartbeat stops and the job goes to another worker. It is cancelled when
    the work is no longer wanted, and may be run again after any point at which it was cut off.
    """
    slots: int = 1
    gives_up: bool = True
    """False for a stage that has to succeed in the end, and so never fails the submission."""
    needs_readiness: bool = True
    """False for a stage that runs even while the worker is unready. It retries an operator's fault like any other."""
    instead: Callable[[ModelyardError], Event] | None = None
    """For a stage that a submission can do without: the event that takes the place of `failed` when it gives up."""

    def target(self, broker: Broker, key: str) -> Target[Event]:
        return _Submission(self, broker, key)


class _Submission:
    def __init__(self, stage: Stage, broker: Broker, submission_id: str) -> None:
        self._stage = stage
        self._broker = broker
        self._id = submission_id
        self._state = fold(submission_id, [])
        self.log = log_of(submission_id)
        self.changes = f"modelyard.*.{submission_id}"

    async def need(self) -> Need:
        is_wanted, state = await self.is_wanted(), self._state
        if state.live and state.is_from_newer_release:
            return "for_a_newer_worker"
        if state.live and state.defect:
            await self.record(state.defect)
            return "over"
        return "wanted" if is_wanted else "over"

    async def is_wanted(self) -> bool:
        self._state = await self._broker.events.state(self._id)
        return self._state.wants(self._stage.name)

    def run(self, held: AsyncExitStack) -> Awaitable[Event | None]:
        return self._stage.run(Job(self._stage.name, self._state, self._broker.journal, held))

    def given_up(self, error: ModelyardError) -> Event:
        failed = Failed.of(self._stage.name, error)
        if self._stage.instead is None:
            return failed
        self.log.warning(f"Going on without a {self._stage.name}. {with_hint(failed.message, failed.hint)}")
        return self._stage.instead(ModelyardError(failed.code, failed.message, failed.hint))

    async def record(self, outcome: Event) -> None:
        if isinstance(outcome, Failed):
            self.log.error(with_hint(outcome.message, outcome.hint), code=outcome.code)
        # Whoever sees the event finds the log complete.
        await self._broker.journal.flush()
        if await self._broker.events.append(self._id, outcome) and isinstance(outcome, Failed):
            metrics.FAILURES.labels(outcome.stage, outcome.code).inc()

    async def announce_wait(self, reason: str) -> None:
        last = await self._broker.journal.lines(self._id)
        if not any(line.entry == reason for line in last[-10:]):
            self.log.warning(reason)
        Job(self._stage.name, self._state, self._broker.journal).report("waiting", reason)
