"""Finding a live submission that serves just what a new one would."""

from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.submission import ADMIN_FIELDS
from modelyard.parsing.submissions import SubmitRequest
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.submissions.inspect import inspect_model
from modelyard_gateway.submissions.submit import submitted_event

# The fields that matter and that `Uploaded.fingerprint` does not cover.
_AS_GIVEN = {"developer_uid", "model_repo", "private", "dedicated", "chat_template_kwargs", *ADMIN_FIELDS}
_AS_GIVEN |= {"reward_model", "reward_repo", "reward_formatter", "selftest"}


async def find_same(caller: Caller, request: SubmitRequest) -> str | None:
    """A folder can be overwritten and a branch can move, so an uploader says what the repo holds now."""
    projection, wanted = caller.context.projection, submitted_event(caller, request, None).model_dump(include=_AS_GIVEN)
    await projection.catch_up()
    alike = {
        uploaded.fingerprint: state.submission_id
        for state in sorted(projection.live(), key=lambda state: state.submitted_at)
        if (submitted := state.get(Submitted)) and submitted.model_repo == request.model_repo
        if (uploaded := state.get(Uploaded)) and submitted.model_dump(include=_AS_GIVEN) == wanted
    }
    if not alike:
        return None
    return alike.get((await inspect_model(caller, request, wants_fingerprint=True)).fingerprint or "")
