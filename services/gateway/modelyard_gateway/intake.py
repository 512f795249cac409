"""Giving a submission its id and putting it in the log."""

import time
import uuid
from typing import Any

import nats.errors
from pydantic import ValidationError

from modelyard.broker.rows import SubmissionToken
from modelyard.domain.events import ADMIN, Submitted, Uploaded
from modelyard.domain.ids import submission_id
from modelyard.domain.reading import MAX_BYTES, SubmitRequest, merged, validate
from modelyard.domain.rewards import objection_to
from modelyard.domain.state import State, Stored
from modelyard.domain.submission import DEFAULT_REWARD
from modelyard_gateway.context import Context
from modelyard_gateway.errors import Refusal

_TRIES = 3


async def submit(context: Context, request: SubmitRequest, replay_of: str | None = None) -> str:
    request_id = uuid.uuid4().hex
    event = Submitted(**request.as_given(), developer_uid=ADMIN, request_id=request_id, replay_of=replay_of)
    if len(event.encode()) > MAX_BYTES:
        raise Refusal(
            "too_large", f"As JSON the submission has over {MAX_BYTES // 1024} KiB.", "Shorten its templates."
        )
    if request.reward_model != DEFAULT_REWARD:
        scorer = await context.broker.aliases.state(request.reward_model)
        if objection := objection_to(request.reward_model, scorer):
            raise objection
    if request.hf_auth_token:
        await context.broker.tokens.put(request_id, SubmissionToken(token=request.hf_auth_token, stored_at=time.time()))
    version = await next_version(context, event.model_repo)
    while not await _take(context, submission_id(event.model_repo, version), event):
        version += 1
    return submission_id(event.model_repo, version)


async def next_version(context: Context, model_repo: str) -> int:
    await context.projection.catch_up()
    return context.projection.highest_version(model_repo) + 1


async def _take(context: Context, candidate: str, event: Submitted) -> bool:
    events = context.broker.events
    # A stray teardown for an id that was not yet in use would end the newcomer at once.
    if (await events.state(candidate)).history:
        return False
    for attempt in range(1, _TRIES + 1):
        try:
            # A publish that timed out may have been stored, and the second is then refused because of our own.
            return await events.append(candidate, event) or _is(await events.stored(event.event_name, candidate), event)
        except nats.errors.TimeoutError:
            if attempt == _TRIES:
                raise
    return False


def _is(stored: Stored | None, event: Submitted) -> bool:
    try:
        return stored is not None and Submitted.model_validate_json(stored.body).request_id == event.request_id
    except ValidationError:
        return False


async def replay_of(context: Context, state: State, changes: dict[str, Any], same_revision: bool) -> SubmitRequest:
    submitted, uploaded = state.get(Submitted), state.get(Uploaded)
    if submitted is None:
        raise Refusal("not_replayable", f"{state.submission_id} was never a valid submission.", "Submit it anew.")
    # An experiment on what serves `prod` must not take its place unasked.
    fields = {key: value for key, value in submitted.as_given().items() if key not in ("alias", "replace")}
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
        fields.pop("revision", None)
    elif submitted.request_id and (own := await context.broker.tokens.get(submitted.request_id)):
        fields["hf_auth_token"] = own.token
    return validate(merged(fields, changes))
