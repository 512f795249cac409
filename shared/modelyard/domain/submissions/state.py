"""A submission's state: a pure fold of its events, whatever their order and however often each is seen."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, TypeVar, get_args

from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.event_reader import is_newer, read_event, read_submitted
from modelyard.domain.submissions.record import Status
from modelyard.errors import SubmissionError

StageName = Literal[
    "upload", "deploy", "restore", "check", "profile", "score", "promote", "reap", "evaluate", "fidelity"
]
ServiceName = Literal["gateway", "uploader", "deployer", "checker", "reaper", "arena", "evaluator"]
SERVICES: tuple[ServiceName, ...] = get_args(ServiceName)
SERVICE_OF: dict[str, ServiceName] = {
    "upload": "uploader",
    "deploy": "deployer",
    "restore": "deployer",
    "check": "checker",
    "profile": "checker",
    "score": "checker",
    "promote": "reaper",
    "reap": "reaper",
    "evaluate": "evaluator",
    "fidelity": "evaluator",
}
E = TypeVar("E", bound=ev.Event)

_PIPELINE: dict[StageName, type[ev.Event]] = {
    "upload": ev.Uploaded,
    "deploy": ev.Deployed,
    "check": ev.Checked,
    "profile": ev.Profiled,
    "score": ev.Scored,
}


class Stored(NamedTuple):
    """An event as the log holds it."""

    name: str
    body: bytes
    timestamp: datetime
    sequence: int


@dataclass(frozen=True)
class State:
    submission_id: str
    history: tuple[Stored, ...]
    events: Mapping[str, ev.Event]
    defect: ev.Failed | None
    """Why the submission has to fail, if one of its events cannot be read."""
    is_from_newer_release: bool = False
    """Its events are read as far as they can be, and its stages are left to a newer worker."""

    def get(self, kind: type[E]) -> E | None:
        event = self.events.get(kind.event_name)
        return event if isinstance(event, kind) else None

    def require(self, kind: type[E]) -> E:
        """For a stage, which runs only after the events before it."""
        event = self.get(kind)
        if event is None:
            raise LookupError(f"{self.submission_id} has no {kind.event_name} event")
        return event

    def stored(self, kind: type[ev.Event]) -> Stored | None:
        return next((stored for stored in self.history if stored.name == kind.event_name), None)

    @property
    def exists(self) -> bool:
        return self.stored(ev.Submitted) is not None

    @property
    def status(self) -> Status:
        submitted = self.get(ev.Submitted)
        if self.get(ev.TornDown) or (submitted and submitted.imported):
            return "torndown"
        if self.get(ev.Failed):
            return "failed"
        if self.get(ev.Deactivated) or self.get(ev.TeardownRequested):
            return "inactive"
        return "deployed" if self.get(ev.Checked) else "pending"

    @property
    def is_private(self) -> bool:
        """The submitter's choice, or else the privacy of the weights. An unreadable submission is private."""
        submitted, uploaded = self.get(ev.Submitted), self.get(ev.Uploaded)
        if submitted is None or submitted.private is not None:
            return submitted is None or bool(submitted.private)
        has_folder = submitted.is_folder or (submitted.base_repo or "").startswith("/")
        return has_folder or bool(submitted.calibration_dataset) or bool(uploaded and uploaded.private)

    @property
    def is_twin(self) -> bool:
        return bool((submitted := self.get(ev.Submitted)) and submitted.twin_of)

    @property
    def is_selftest(self) -> bool:
        return bool((submitted := self.get(ev.Submitted)) and submitted.selftest)

    @property
    def is_temporary(self) -> bool:
        """It is checked, but is not profiled, scored, offered for chats or put into battles."""
        return self.is_twin or self.is_selftest

    @property
    def submitted_at(self) -> datetime:
        """The submission must exist. For imported history, this is the time that the other system gave."""
        submitted, stored = self.get(ev.Submitted), self.stored(ev.Submitted) or self.history[0]
        past = submitted.past if submitted and submitted.imported else None
        return (past and past.timestamp) or stored.timestamp

    @property
    def live(self) -> bool:
        """Somebody still wants this model served."""
        return self.exists and self.status in ("pending", "deployed")

    @property
    def ended(self) -> bool:
        """The submission's remaining resources may be removed."""
        return self.exists and (self.status in ("failed", "torndown") or self.get(ev.TeardownRequested) is not None)

    @property
    def due(self) -> StageName | None:
        """The stage that should run next. `reap` stays due after `failed`, and is idempotent."""
        if self.ended:
            return None if self.status == "torndown" else "reap"
        if not self.live:
            return None
        # A score that rejects the model is not done until the model is deactivated.
        last: StageName | None = "score" if (scored := self.get(ev.Scored)) and scored.rejection else None
        return next((stage for stage, result in _PIPELINE.items() if not self.get(result)), last)

    @property
    def has_engine(self) -> bool:
        """It is live and was deployed. Its engine should be running, although it may be down just now."""
        return self.live and self.due not in ("upload", "deploy")

    @property
    def takes_requests(self) -> bool:
        """It has an engine and has passed its check."""
        return self.status == "deployed" and self.has_engine

    def wants(self, stage: StageName) -> bool:
        if stage == "restore":
            # Starting an engine again leaves no event, so it may be done at any time after `deployed`.
            return self.has_engine
        if stage == "promote":
            # Moving an alias leaves no event either.
            return self.live and self.due is None and bool((asked := self.get(ev.Submitted)) and asked.alias)
        return self.due == stage


def fold(submission_id: str, log: Iterable[Stored]) -> State:
    first: dict[str, Stored] = {}
    for stored in sorted(log, key=lambda stored: stored.sequence):
        if stored.name in ev.EVENTS:
            first.setdefault(stored.name, stored)
    is_from_newer_release = any(is_newer(ev.EVENTS[name], stored.body) for name, stored in first.items())
    events: dict[str, ev.Event] = {}
    defect = None
    # From last to first: `submitted` needs to know whether an uploader accepted it, and the first defect is the cause.
    for name, kind in reversed(ev.EVENTS.items()):
        if name not in first:
            continue
        try:
            if kind is ev.Submitted:
                is_accepted = is_from_newer_release or ev.Uploaded.event_name in events
                events[name] = read_submitted(submission_id, first[name].body, is_accepted=is_accepted)
            else:
                events[name] = read_event(kind, first[name].body)
        except SubmissionError as error:
            defect = None if is_from_newer_release else ev.Failed.of("upload" if kind is ev.Submitted else name, error)
    return State(submission_id, tuple(first.values()), events, defect, is_from_newer_release)
