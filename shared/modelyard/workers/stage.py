"""What a service gives the worker loop, and what the loop gives it back."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Literal

from structlog.typing import FilteringBoundLogger

from modelyard.broker.streams.journal import Journal
from modelyard.domain.submissions.events import Event
from modelyard.domain.submissions.record import Activity, Progress
from modelyard.domain.submissions.state import StageName, State
from modelyard.errors import ModelyardError
from modelyard.workers.logs import log_of


class NotYet(Exception):
    """The job has to let another go first. It frees its slot and comes again shortly, at no cost."""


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
