"""Finding out whether a submission would be accepted, without submitting it."""

from modelyard.broker.rpc.inspect import INSPECT_SUBJECT, InspectAnswer, InspectRequest, Verdict
from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.ids import submission_id
from modelyard.domain.submissions.scorers import is_reusable, submission_of_scorer
from modelyard.domain.submissions.state import State
from modelyard.errors import ModelyardError, SubmissionError
from modelyard.parsing.submissions import SubmitRequest
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.context import Context
from modelyard_gateway.datasets.lookup import require_calibration
from modelyard_gateway.http.errors import Refusal
from modelyard_gateway.submissions.submit import checked_event, next_version, require_quota_and_scorer, submitted_event

_INSPECT_TIMEOUT = 120
# It travels in one message of NATS.
_MAX_QUESTION_BYTES = 512 * 1024


async def inspect_submission(
    caller: Caller,
    request: SubmitRequest,
    replayed: State | None = None,
    *,
    manifest: bool = False,
    preview: Conversation | None = None,
    artifact_of: str | None = None,
) -> Verdict:
    """The model, and then all else that could refuse it. Stored weights (`artifact_of`) have no files to inspect."""
    event = submitted_event(caller, request, replayed)
    if artifact_of and replayed:
        event = event.model_copy(update={"artifact_of": artifact_of})
        verdict, kind = Verdict(accepted=True), replayed.require(Uploaded).kind
    else:
        verdict = await inspect_model(caller, request, replayed, manifest=manifest, preview=preview)
        if verdict.plan is None:
            return verdict
        kind = verdict.plan.kind
    try:
        await require_quota_and_scorer(caller, await checked_event(caller, event))
        if event.reward_repo and kind == "chat":
            await _require_scorer_in_repo(caller.context, event, request.hf_auth_token)
    except (Refusal, SubmissionError) as error:
        return verdict.model_copy(update={"accepted": False, "error": Problem.of(error)})
    return verdict


async def inspect_model(
    caller: Caller,
    request: SubmitRequest,
    replayed: State | None = None,
    *,
    manifest: bool = False,
    preview: Conversation | None = None,
    wants_fingerprint: bool = False,
) -> InspectAnswer:
    """Only what an uploader says of the model and its recipe."""
    version = await next_version(caller.context, request.model_repo) if manifest else None
    question = InspectRequest(
        submission=submitted_event(caller, request, replayed),
        hf_auth_token=request.hf_auth_token,
        manifest_for=submission_id(request.model_repo, version) if version else None,
        preview=preview,
        wants_fingerprint=wants_fingerprint,
    )
    await require_calibration(caller, question.submission)
    return await _ask(caller.context, question)


async def _require_scorer_in_repo(context: Context, event: Submitted, token: str | None) -> None:
    """The uploader would reuse a live submission of the `reward_repo`, or else submit it."""
    await context.projection.catch_up()
    for state in context.projection.live():
        if is_reusable(state, event) and (uploaded := state.get(Uploaded)):
            return _require_scorer(event, uploaded.kind)
    verdict = await _ask(context, InspectRequest(submission=submission_of_scorer(event), hf_auth_token=token))
    if error := verdict.error:
        message = f"The scorer {event.reward_repo} would fail ({error.code}): {error.message}"
        raise SubmissionError("scorer_failed", message, error.hint)
    return _require_scorer(event, verdict.plan.kind if verdict.plan else None)


def _require_scorer(event: Submitted, kind: str | None) -> None:
    if kind != "scorer":
        message = f"reward_repo {event.reward_repo!r} is a chat model, which gives no scores."
        raise SubmissionError("not_a_scorer", message, "Name the repo of a reward model or a classifier.")


async def _ask(context: Context, question: InspectRequest) -> InspectAnswer:
    if len(question.model_dump_json(exclude_unset=True).encode()) > _MAX_QUESTION_BYTES:
        message = f"Before a model is submitted, it and the chat may have {_MAX_QUESTION_BYTES // 1024} KiB together."
        raise Refusal("too_large", message, "Send a shorter chat, or submit the model and preview its id.")
    answer = await context.ask("uploader", INSPECT_SUBJECT, question, _INSPECT_TIMEOUT)
    verdict = InspectAnswer.model_validate_json(answer.data)
    if verdict.error and "Modelyard-Fault" in (answer.headers or {}):
        raise ModelyardError(verdict.error.code, verdict.error.message, verdict.error.hint)
    return verdict
