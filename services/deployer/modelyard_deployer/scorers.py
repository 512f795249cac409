"""A model reserves no memory until the scorers that it needs have passed their checks and are awake."""

from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.scorers import scorer_error, scorer_named_by
from modelyard.domain.submissions.state import State
from modelyard.settings import Settings
from modelyard_deployer.buckets import Buckets


def scorers_for(state: State, settings: Settings) -> list[str]:
    """The ids or aliases of those that rank its replies, and that classify them until it is scored."""
    if (uploaded := state.get(Uploaded)) is None or uploaded.kind == "scorer" or state.is_temporary:
        return []
    names = (scorer_named_by(state) or settings.default_reward_model, state.due and settings.safety_classifier)
    return [name for name in names if name]


async def awaited_scorer(buckets: Buckets, state: State, settings: Settings) -> str | None:
    """Why the submission must wait, or None. Raises if its own scorer is unusable; an unusable default is skipped."""
    own = scorer_named_by(state)
    for name in scorers_for(state, settings):
        scorer = await buckets.aliases.state(name)
        if objection := scorer_error(name, scorer):
            if name == own and state.due == "deploy":
                raise objection
        elif scorer.status == "pending":
            if name == (own or settings.default_reward_model) and state.due == "deploy":
                return f"Waiting for its scorer {scorer.submission_id} to be checked."
        elif await _is_about_to_wake(buckets, scorer.submission_id):
            return f"Waiting for the scorer {scorer.submission_id} to wake."
    return None


async def _is_about_to_wake(buckets: Buckets, submission_id: str) -> bool:
    endpoints, condition = await buckets.endpoints.get(submission_id), await buckets.conditions.get(submission_id)
    return bool(endpoints and endpoints.sleep) and not (condition and condition.alert)
