"""Asking an uploader whether a model would be accepted, without submitting it."""

from modelyard.broker.rpc.inspect import INSPECT_SUBJECT, InspectAnswer, InspectRequest
from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.submissions.ids import submission_id
from modelyard.errors import ModelyardError
from modelyard.parsing.submissions import SubmitRequest
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.datasets.lookup import require_calibration
from modelyard_gateway.http.errors import Refusal
from modelyard_gateway.submissions.submit import next_version, submitted_event

_INSPECT_TIMEOUT = 120
# It travels in one message of NATS.
_MAX_QUESTION_BYTES = 512 * 1024


async def inspect_model(
    caller: Caller,
    request: SubmitRequest,
    manifest: bool = False,
    preview: Conversation | None = None,
    wants_fingerprint: bool = False,
) -> InspectAnswer:
    version = await next_version(caller.context, request.model_repo) if manifest else None
    question = InspectRequest(
        submission=submitted_event(caller, request, None),
        hf_auth_token=request.hf_auth_token,
        manifest_for=submission_id(request.model_repo, version) if version else None,
        preview=preview,
        wants_fingerprint=wants_fingerprint,
    )
    await require_calibration(caller, question.submission)
    if len(question.model_dump_json(exclude_unset=True).encode()) > _MAX_QUESTION_BYTES:
        message = f"Before a model is submitted, it and the chat may have {_MAX_QUESTION_BYTES // 1024} KiB together."
        raise Refusal("too_large", message, "Send a shorter chat, or submit the model and preview its id.")
    answer = await caller.context.ask("uploader", INSPECT_SUBJECT, question, _INSPECT_TIMEOUT)
    verdict = InspectAnswer.model_validate_json(answer.data)
    if verdict.error and "Modelyard-Fault" in (answer.headers or {}):
        raise ModelyardError(verdict.error.code, verdict.error.message, verdict.error.hint)
    return verdict
