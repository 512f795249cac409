"""Compares what should run with what does run, and gives the deployer's next step and any alert. Pure."""

from dataclasses import dataclass
from typing import Literal

from modelyard.broker.buckets.rows import Condition, Endpoints
from modelyard.domain.engines.ledger import Reservation
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.state import State
from modelyard.errors import OperatorError
from modelyard.runtimes.runtime import EngineStatus

Step = Literal["deploy", "restore", "leave_queue"]


@dataclass(frozen=True)
class Situation:
    state: State
    reservation: Reservation
    seen: EngineStatus
    replicas: int
    """The number of replicas that is wanted now."""
    published: frozenset[str]
    """The replicas that get requests."""
    no_room: str | None
    """Why a replica is waiting: for memory, for a node, or for its scorer."""
    is_crash_loop: bool = False
    """The engine crashed too often, and nothing protects the submission."""
    failure: Problem | None = None
    """Why the last attempt to start its engines failed, while that is being retried."""


def next_endpoints(old: Endpoints, seen: EngineStatus) -> Endpoints:
    """Drops the replicas that have died, and drains those that are leaving. Only the launcher adds replicas."""
    staying = [url for url in old.urls if url in seen.urls]
    leaving = [url for url in old.urls if url in (*seen.leaving, seen.service_url)]
    draining = [url for url in old.draining if url in (*seen.urls, *seen.leaving, seen.service_url)]
    # A replica that is leaving keeps serving until one that stays has answered.
    return (
        Endpoints(urls=staying, draining=draining + leaving) if staying else Endpoints(urls=leaving, draining=draining)
    )


def next_step(now: Situation) -> Step | None:
    state, seen = now.state, now.seen
    if not state.live:
        # The reaper removes running engines, after the grace period.
        return "leave_queue" if now.reservation.devices is None else None
    due: Step = "deploy" if state.due == "deploy" else "restore"
    if now.reservation.awaits_scorer:
        return None if now.no_room else due
    if now.reservation.devices is None:
        return due if due == "deploy" and now.replicas != now.reservation.replicas else None
    has_spare_memory = len(now.reservation.devices) > now.replicas and not seen.leaving
    if now.replicas != now.reservation.replicas or has_spare_memory or not seen.intact:
        return due
    if due == "deploy":
        return due if seen.urls or seen.blocker or not seen.waiting else None
    # Applying the objects again picks up settings that the operator has fixed since.
    is_stuck = not seen.up and (now.is_crash_loop or isinstance(seen.blocker, OperatorError))
    return due if is_stuck or not now.published.issuperset(seen.urls) else None


def condition_of(now: Situation) -> Condition:
    """Only a replica that has answered counts as ready. Extra replicas that are still loading raise no alert."""
    seen = now.seen
    ready = seen.up if seen.service_url in now.published else len(now.published.intersection(seen.urls))
    count = f"{ready} of {now.replicas} replicas serve."
    alert = None
    failure = now.failure if ready < now.replicas else None
    if cause := seen.blocker or next((crash.error for crash in seen.crashes), None) or failure:
        alert = Problem(code=cause.code, message=f"{count} {cause.message}", hint=cause.hint)
    elif now.no_room:
        alert = Problem(code="no_room", message=f"{count} {now.no_room}", hint="Add hardware, or tear down a model.")
    elif not ready:
        alert = Problem(code="engine_down", message=f"{count} The deployer is {seen.doing}.")
    return Condition(ready=ready, alert=alert)
