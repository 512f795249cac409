"""Who depends on which scorer, whether one can be used, and what its scores mean. Pure."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from modelyard.domain.submissions.events import Failed, Submitted, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import DEFAULT_REWARD
from modelyard.errors import SubmissionError


def scorer_named_by(state: State) -> str | None:
    """The id or alias that picks this submission's replies, unless that is left to the default."""
    submitted, uploaded = state.get(Submitted), state.get(Uploaded)
    if submitted is None or (uploaded and uploaded.kind == "scorer"):
        return None
    name = (uploaded and uploaded.reward_model) or submitted.reward_model
    return None if name == DEFAULT_REWARD else name


def users_of(scorer: State, others: Iterable[State], aliases: Mapping[str, str], operators: Iterable[str]) -> list[str]:
    """`operators` are the scorers that the settings name."""
    names = {scorer.submission_id, *(alias for alias, target in aliases.items() if target == scorer.submission_id)}
    repo = submitted.model_repo if (submitted := scorer.get(Submitted)) else None

    def uses(state: State) -> bool:
        # Before it is uploaded, a submission with a `reward_repo` may still choose any scorer of that repo.
        is_about_to = state.due == "upload" and (asked := state.get(Submitted)) and asked.reward_repo == repo
        return state.live and (scorer_named_by(state) in names or bool(is_about_to and repo))

    users = sorted(state.submission_id for state in others if uses(state))
    return users + (["the operator's settings"] if names.intersection(operators) else [])


def submission_of_scorer(asker: Submitted, **more: Any) -> Submitted:
    """What is submitted for a `reward_repo`."""
    inherited = asker.model_dump(include={"developer_uid", "max_parameters"}, exclude_none=True)
    inherited |= {"private": True} if asker.private else {}
    return Submitted(model_repo=asker.reward_repo, on_demand=True, **inherited, **more)


def is_reusable(scorer: State, asker: Submitted, *, any_weights: bool = False) -> bool:
    """For a `reward_repo`. Another developer's scorer may come from a repo that this one cannot read."""
    found = scorer.get(Submitted)
    if not (scorer.live and found):
        return False
    is_newest = found.revision == "main" and not found.artifact_of
    is_own = (found.model_repo, found.developer_uid) == (asker.reward_repo, asker.developer_uid)
    return is_own and (any_weights or is_newest)


def scorer_error(name: str, scorer: State) -> SubmissionError | None:
    """Why the scorer can never be used, or None. A pending scorer is not an error."""
    hint = "Name another scorer, or none."
    if not scorer.exists:
        return SubmissionError("scorer_not_found", f"reward_model {name!r} is not a submission or an alias.", hint)
    if not scorer.live:
        cause = f" ({failed.code}): {failed.message}" if (failed := scorer.get(Failed)) else "."
        return SubmissionError("scorer_failed", f"The scorer {scorer.submission_id} is {scorer.status}{cause}", hint)
    if (uploaded := scorer.get(Uploaded)) and uploaded.kind != "scorer":
        return SubmissionError("not_a_scorer", f"reward_model {name!r} is a chat model, which gives no scores.", hint)
    return None


def reward_of(scores: list[float]) -> float:
    """A single label's score, or the log-odds of the last label against the others."""
    *others, last = scores
    if not others:
        return last
    top = max(others)
    return last - top - math.log(sum(math.exp(score - top) for score in others))
