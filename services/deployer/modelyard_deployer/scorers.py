"""A submission reserves no memory until the scorer that ranks its replies has passed its check."""

from modelyard.broker.buckets.aliases import Aliases
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.scorers import scorer_error, scorer_named_by
from modelyard.domain.submissions.state import State


async def awaited_scorer(aliases: Aliases, state: State, default: str | None) -> str | None:
    """Why the submission must wait, or None. Raises if its own scorer is unusable; an unusable default is skipped."""
    own = scorer_named_by(state)
    name = own or default
    if name is None or state.due != "deploy" or state.require(Uploaded).kind == "scorer":
        return None
    scorer = await aliases.state(name)
    objection = scorer_error(name, scorer)
    if objection and own:
        raise objection
    is_due = not objection and scorer.status == "pending"
    return f"Waiting for its scorer {scorer.submission_id} to be checked." if is_due else None
