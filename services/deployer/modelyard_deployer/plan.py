"""Compares what should run with what does run, and gives the deployer's next step and any alert. Pure."""

from dataclasses import dataclass
from typing import Literal

from modelyard.broker.buckets.rows import Condition, Endpoints
from modelyard.domain.engines.engine import Engine
from modelyard.domain.engines.ledger import Reservation
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.state import State
from modelyard.errors import OperatorError
from modelyard.runtimes.runtime import EngineStatus

Step = Literal["deploy", "restore"]


@dataclass(frozen=True)
class Situation:
    """Of one live submission on an engine that is awake."""

    state: State
    engine: Engine
    is_lead: bool
    reservation: Reservation
    seen: EngineStatus
    replicas: int
    """The number of replicas that the engine's users want now."""
    published: frozenset[str]
    """The replicas that get requests."""
    no_room: str | None
    """Why a replica is waiting: for memory, for a node, or for its scorer."""
    is_crash_loop: bool = False
    """The engine crashed too often, and nothing protects the submission."""
    failure: Problem | None = None
    """Why the last attempt to start its engines failed, while that is being retried."""
    is_waking: bool = False


def following(old: Endpoints, engine: Engine, submission_id: str) -> Endpoints:
    """The row with the engine's names. From falling asleep until a replica answers again, it makes chats wait."""
    user = engine.user(submission_id)
    named = old.model_copy(update={"engine_id": engine.engine_id, "adapter": user and user.adapter})
    if engine.state == "asleep":
        return named.model_copy(update={"urls": [], "draining": [], "sleep": "asleep"})
    return named.model_copy(update={"sleep": "waking" if old.sleep and not old.urls else None})


def next_endpoints(old: Endpoints, seen: EngineStatus) -> Endpoints:
    """Drops the replicas that have died, and drains those that are leaving. Only the launcher adds replicas."""
    staying = [url for url in old.urls if url in seen.urls]
    leaving = [url for url in old.urls if url in (*seen.leaving, seen.service_url)]
    draining = [url for url in old.draining if url in (*seen.urls, *seen.leaving, seen.service_url)]
    # A replica that is leaving keeps serving until one that stays has answered.
    return old.model_copy(update={"urls": staying or leaving, "draining": draining + (leaving if staying else [])})


def due_step(state: State) -> Step:
    return "deploy" if state.due == "deploy" else "restore"


def next_step(now: Situation) -> Step | None:
    seen, due = now.seen, due_step(now.state)
    answered = set(now.engine.answered).intersection(seen.urls)
    if not now.is_lead:
        can_go_on = answered and (due == "deploy" or not now.published.issuperset(answered))
        return due if can_go_on or (now.is_crash_loop and not seen.up) else None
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
    return due if is_stuck or not (now.published & answered).issuperset(seen.urls) else None


def condition_of(now: Situation) -> Condition:
    """Only a replica that has answered counts as ready. Loading an extra replica, or waking, is no alert."""
    seen = now.seen
    ready = seen.up if seen.service_url in now.published else len(now.published.intersection(seen.urls))
    count = f"{ready} of {now.replicas} replicas serve."
    alert = None
    failure = now.failure if ready < now.replicas else None
    if cause := seen.blocker or next((crash.error for crash in seen.crashes), None) or failure:
        alert = Problem(code=cause.code, message=f"{count} {cause.message}", hint=cause.hint)
    elif now.no_room and not now.is_waking:
        alert = Problem(code="no_room", message=f"{count} {now.no_room}", hint="Add hardware, or tear down a model.")
    elif not (ready or now.is_waking):
        alert = Problem(code="engine_down", message=f"{count} The deployer is {seen.doing}.")
    return Condition(ready=ready, alert=alert)
