"""Building a new request from an earlier submission and the changes to it."""

from typing import Any

from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import ADMIN_FIELDS, PROMOTION_FIELDS, GenerationParams, Submission
from modelyard.parsing.submissions import SubmitRequest, merged, validate
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.http.errors import Refusal, require_no_twin
from modelyard_gateway.submissions.submit import submit_model

_LENGTHS = ("max_input_tokens", "max_output_tokens")


async def resubmit_request(caller: Caller, state: State, changes: dict[str, Any], same_revision: bool) -> SubmitRequest:
    submitted, uploaded = state.get(Submitted), state.get(Uploaded)
    if submitted is None:
        raise Refusal(
            "not_replayable",
            f"{state.submission_id} was never a valid submission.",
            "Correct it, and submit it as a new one.",
        )
    require_no_twin(state)
    # An experiment on what serves `prod` must not take its place unasked.
    dropped = (*PROMOTION_FIELDS, *(() if caller.key.role == "admin" else ADMIN_FIELDS))
    fields = {key: value for key, value in submitted.as_given().items() if key not in dropped}
    if changes.get("reward_model") or changes.get("reward_repo"):
        fields = {key: value for key, value in fields.items() if key not in ("reward_model", "reward_repo")}
    if same_revision:
        if not uploaded:
            hint = "Do not ask for the same revision. It then gets the weights that are there now, which may differ."
            raise Refusal("not_replayable", f"{state.submission_id} ended before its weights were recorded.", hint)
        fields |= {"revision": uploaded.commit} if uploaded.commit else {}
        fields |= {"base_revision": uploaded.base_commit} if uploaded.base_commit else {}
    base = submitted.base_repo or (uploaded and uploaded.base_repo)
    is_other_model = changes.get("model_repo", submitted.model_repo) != submitted.model_repo
    if changes.get("base_repo", base) not in (submitted.base_repo, base) or (
        is_other_model and not submitted.base_repo
    ):
        fields.pop("base_revision", None)
    if uploaded and submitted.formatter == "auto" and isinstance(changes.get("formatter"), dict):
        # Changing one template keeps the four others that the record shows.
        fields["formatter"] = uploaded.formatter.model_dump()
        kept = {} if changes.get("preset") else defaults_of_own_template(submitted, uploaded.generation_params)
        # Lengths were fitted to this model, and may not fit another.
        kept = {name: value for name, value in kept.items() if name == "stopping_words" or not is_other_model}
        fields = merged(fields, {"generation_params": kept})
    if is_other_model:
        # What was said of one repo must not publish another.
        fields = {
            key: value for key, value in fields.items() if key != "revision" and (key, value) != ("private", False)
        }
    elif submitted.request_id and (own := await caller.context.buckets.tokens.get(submitted.request_id)):
        may_use = (caller.key.role == "admin" or not own.is_lent) and not changes.get("hf_auth_token")
        fields |= {"hf_auth_token": caller.context.cipher.token_of(own)} if may_use else {}
    request = validate(merged(fields, changes))
    if request.calibration_dataset not in (None, submitted.calibration_dataset) and fields.get("private") is False:
        # Nor must it publish weights that were calibrated on a dataset since.
        request = validate(merged({key: value for key, value in fields.items() if key != "private"}, changes))
    if same_revision and uploaded and _is_from_folder(state):
        _require_same_weights(state.submission_id, submitted, uploaded, request)
    return request


def defaults_of_own_template(asked: Submission, in_effect: GenerationParams) -> dict[str, Any]:
    """The generation parameters that a model got with `formatter: auto`, and might not get with another formatter."""
    if asked.preset:
        return {}
    usual = GenerationParams()
    raised = {name for name in _LENGTHS if getattr(in_effect, name) > getattr(usual, name)}
    return in_effect.model_dump(include={"stopping_words", *raised} - asked.generation_params.model_fields_set)


def artifact_to_serve(state: State, same_revision: bool) -> str | None:
    """A folder has no commit to name, so its same revision is its stored artifact."""
    return state.submission_id if same_revision and _is_from_folder(state) else None


def _is_from_folder(state: State) -> bool:
    """The model or its base is a folder, and so has no commit."""
    uploaded = state.get(Uploaded)
    return state.require(Submitted).is_folder or bool(uploaded and uploaded.base_repo and not uploaded.base_commit)


def _require_same_weights(name: str, submitted: Submitted, uploaded: Uploaded, request: SubmitRequest) -> None:
    modes = (submitted.quantization_mode, uploaded.quantization)
    if (
        request.model_repo != submitted.model_repo
        or request.quantization_mode not in modes
        or request.calibration_dataset != submitted.calibration_dataset
        or request.base_repo not in (submitted.base_repo, uploaded.base_repo)
        or request.adapter_mode not in (submitted.adapter_mode, uploaded.served_as and uploaded.served_as.mode)
    ):
        message = f"{name} is from a folder, so its revision is its stored weights, whose quantization is {modes[1]}."
        hint = (
            "Keep its model_repo, base_repo, adapter_mode, quantization_mode and calibration. "
            "Or do not ask for the same revision, and the folder is read as it is now."
        )
        raise Refusal("not_replayable", message, hint)


async def resubmit_model(
    caller: Caller, state: State, request: SubmitRequest, same_revision: bool, idempotency_key: str | None
) -> str:
    own_fields = {"artifact_of": name} if (name := artifact_to_serve(state, same_revision)) else {}
    return await submit_model(caller, request, state, idempotency_key, **own_fields)
