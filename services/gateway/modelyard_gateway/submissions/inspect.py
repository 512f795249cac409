"""Asking an uploader whether a model would be accepted, without submitting it."""

from modelyard.broker.rpc.inspect import INSPECT_SUBJECT, InspectRequest, Verdict
from modelyard.domain.submissions.ids import submission_id
from modelyard.errors import ModelyardError
from modelyard.parsing.submissions import SubmitRequest
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.submissions.submit import next_version, submitted_event

_INSPECT_TIMEOUT = 120


async def inspect_model(caller: Caller, request: SubmitRequest, manifest: bool = False) -> Verdict:
    version = await next_version(caller.context, request.model_repo) if manifest else None
    question = InspectRequest(
        submission=submitted_event(caller, request, None),
        hf_auth_token=request.hf_auth_token,
        manifest_for=submission_id(request.model_repo, version) if version else None,
    )
    answer = await caller.context.ask("uploader", INSPECT_SUBJECT, question, _INSPECT_TIMEOUT)
    verdict = Verdict.model_validate_json(answer.data)
    if verdict.error and "Modelyard-Fault" in (answer.headers or {}):
        raise ModelyardError(verdict.error.code, verdict.error.message, verdict.error.hint)
    return verdict
