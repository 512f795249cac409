"""Building a new request from an earlier submission and the changes to it."""

from typing import Any

from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import ADMIN_FIELDS
from modelyard.parsing.submissions import SubmitRequest, merged, validate
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.http.errors import Refusal


async def resubmit_request(caller: Caller, state: State, changes: dict[str, Any], same_revision: bool) -> SubmitRequest:
    submitted, uploaded = state.get(Submitted), state.get(Uploaded)
    if submitted is None:
        raise Refusal(
            "not_replayable",
            f"{state.submission_id} was never a valid submission.",
            "Correct it and use `modelyard submit`.",
        )
    # An experiment on what serves `prod` must not take its place unasked.
    dropped = ("alias", "replace", *(() if caller.key.role == "admin" else ADMIN_FIELDS))
    fields = {key: value for key, value in submitted.as_given().items() if key not in dropped}
    if changes.get("reward_model") or changes.get("reward_repo"):
        fields = {key: value for key, value in fields.items() if key not in ("reward_model", "reward_repo")}
    if same_revision:
        if not (uploaded and uploaded.commit):
            why = "is a folder, which has no commit" if submitted.is_folder else "ended before its commit was recorded"
            raise Refusal("not_replayable", f"{state.submission_id} {why}.", "Resubmit it without --same-revision.")
        fields["revision"] = uploaded.commit
    if uploaded and submitted.formatter == "auto" and isinstance(changes.get("formatter"), dict):
        # Changing one template keeps the four others that the record shows.
        fields["formatter"] = uploaded.formatter.model_dump()
    if changes.get("model_repo", submitted.model_repo) != submitted.model_repo:
        # What was said of one repo must not publish another.
        fields = {
            key: value for key, value in fields.items() if key != "revision" and (key, value) != ("private", False)
        }
    elif submitted.request_id and (own := await caller.context.buckets.tokens.get(submitted.request_id)):
        fields |= {"hf_auth_token": own.token} if caller.key.role == "admin" or not own.is_lent else {}
    return validate(merged(fields, changes))
