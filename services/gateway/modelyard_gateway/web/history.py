"""What has happened to a submission, and how it differs from its other versions. Pure."""

from datetime import datetime
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from modelyard.domain.submissions.events import Failed, Submitted, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import PROMOTION_FIELDS, Submission

_STEPS = {"uploaded": "Prepare", "deployed": "Deploy", "checked": "Check", "profiled": "Profile", "scored": "Score"}
_ENDINGS = ("failed", "deactivated", "teardown_requested", "torndown")
_NOT_IN_REPLIES = (*PROMOTION_FIELDS, "model_name", "tags", "private", "replicas", "dedicated", "fidelity")


class Step(NamedTuple):
    name: str
    outcome: Literal["done", "running", "failed", "cancelled", "ahead"]
    seconds: float | None = None


class Change(NamedTuple):
    field: str
    old: object
    new: object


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


def changes_in(versions: list[State]) -> dict[str, list[Change]]:
    """Of each but the last, from the one after it; the newest is first."""
    changes = {}
    for newer, older in pairwise(versions):
        new, old = _recipe(newer), _recipe(older)
        if isinstance(new["formatter"], dict) and isinstance(old["formatter"], dict):
            new |= new.pop("formatter")
            old |= old.pop("formatter")
        commits = [up.commit[:10] for state in (older, newer) if (up := state.get(Uploaded)) and up.commit]
        if len(commits) == 2:
            old["commit"], new["commit"] = commits
        fields = [field for field in {**new, **old} if new.get(field) != old.get(field)]
        changes[newer.submission_id] = [Change(field, old.get(field), new.get(field)) for field in fields]
    return changes


def differences_in(states: list[State]) -> dict[str, dict[str, object]]:
    """For each submission, its values of the fields in which their recipes are not all the same."""
    recipes = {state.submission_id: _recipe_in_use(state) for state in states if state.get(Submitted)}
    fields = dict.fromkeys(field for recipe in recipes.values() for field in recipe if field not in _NOT_IN_REPLIES)
    first = next(iter(recipes.values()), {})
    differing = [field for field in fields if any(one.get(field) != first.get(field) for one in recipes.values())]
    return {name: {field: recipe.get(field) for field in differing} for name, recipe in recipes.items()}


def _recipe_in_use(state: State) -> dict[str, Any]:
    """With the sampling as it was fitted to the model."""
    recipe = _recipe(state)
    if isinstance(recipe["formatter"], dict):
        recipe |= recipe["formatter"] | {"formatter": "custom"}
    if uploaded := state.get(Uploaded):
        recipe |= uploaded.generation_params.model_dump(mode="json")
        recipe["commit"] = uploaded.commit and uploaded.commit[:10]
        recipe["weights"] = "+".join(artifact.address[:8] for artifact in uploaded.artifacts)
    return recipe


def _recipe(state: State) -> dict[str, Any]:
    recipe = state.require(Submitted).model_dump(mode="json", include=set(Submission.model_fields))
    params: dict[str, Any] = recipe.pop("generation_params")
    return recipe | params
