"""What has happened to a submission. Pure."""

from datetime import datetime
from typing import Literal, NamedTuple

from modelyard.domain.submissions.events import Failed
from modelyard.domain.submissions.state import State

_STEPS = {"uploaded": "Prepare", "deployed": "Deploy", "checked": "Check", "profiled": "Profile", "scored": "Score"}
_ENDINGS = ("failed", "deactivated", "teardown_requested", "torndown")


class Step(NamedTuple):
    name: str
    outcome: Literal["done", "running", "failed", "cancelled", "ahead"]
    seconds: float | None = None


def timeline_of(state: State, now: datetime) -> list[Step]:
    """A step's time includes its wait for a worker or for free memory."""
    at = {stored.name: stored.timestamp for stored in state.history}
    ended = min((at[name] for name in _ENDINGS if name in at), default=None)
    steps: list[Step] = []
    began: datetime | None = at["submitted"]
    for event, name in (*_STEPS.items(), ("", "Serve")):
        if began is None:
            steps.append(Step(name, "ahead"))
        elif event in at:
            steps.append(Step(name, "done", _between(began, at[event])))
        elif ended is None:
            steps.append(Step(name, "running", _between(began, now)))
        else:
            outcome: Literal["done", "cancelled"] = "cancelled" if event else "done"
            steps.append(Step(name, "failed" if state.get(Failed) else outcome, _between(began, ended)))
        began = began and at.get(event)
    if asked := at.get("teardown_requested"):
        steps.append(
            Step("Tear down", "done" if "torndown" in at else "running", _between(asked, at.get("torndown", now)))
        )
    return steps


def _between(start: datetime, end: datetime) -> float:
    return max((end - start).total_seconds(), 0)
