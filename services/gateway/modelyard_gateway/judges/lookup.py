"""Finds the judge that a name stands for."""

from modelyard.domain.evaluations.evaluation import JudgeRef
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.ids import is_valid_id
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.http.errors import Refusal


async def judge_for(caller: Caller, name: str | None) -> JudgeRef:
    """An alias becomes an id, and an external judge keeps its URL and model, whatever the name stands for later."""
    if name is None:
        return JudgeRef(kind="likelihood")
    buckets = caller.context.buckets
    state, external = await buckets.aliases.state(name), await buckets.judges.get(name) if is_valid_id(name) else None
    if external and state.exists:
        message = f"{name} names both a model here and an external judge, which would be sent the conversations."
        hint = "Give the model's id, or have an admin add the external judge under another name."
        raise Refusal("ambiguous_judge", message, hint)
    if external:
        return JudgeRef(kind="external", name=name, url=external.url, model=external.model)
    if not (state.exists and caller.key.sees(state)):
        hint = "Give the id or alias of a scorer or a chat model, or an external judge that an admin has added."
        raise Refusal("not_found", f"There is no judge {name[:80]!r}.", hint)
    if not (state.live and (uploaded := state.get(Uploaded))):
        hint = "Wait until it is deployed." if state.live else "Resubmit it."
        raise Refusal("not_serving", f"The judge {state.submission_id} is {state.status}.", hint)
    return JudgeRef(kind=uploaded.kind, name=state.submission_id)
