"""A submission holds no room until the scorer that picks its replies is checked."""

from modelyard.broker.buckets.aliases import Aliases
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.scorers import scorer_error, scorer_named_by
from modelyard.domain.submissions.state import State


async def awaited_scorer(aliases: Aliases, state: State, default: str | None) -> str | None:
    """Why it has to wait, if it does. Raises if its own scorer will never serve; the operator's is done without."""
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
