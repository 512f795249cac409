"""Giving a submission its id and putting it in the log."""

import hashlib
import json
import time
import uuid
from typing import Any

import nats.errors
from pydantic import BaseModel

from modelyard.broker.buckets.rows import SubmissionToken
from modelyard.broker.rpc.inspect import INSPECT_SUBJECT, InspectRequest, Verdict
from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.ids import submission_id
from modelyard.domain.submissions.scorers import objection_to
from modelyard.domain.submissions.state import State, fold
from modelyard.domain.submissions.submission import ADMIN_FIELDS, DEFAULT_REWARD
from modelyard.errors import ModelyardError
from modelyard.parsing.imported_records import imported_from
from modelyard.parsing.submissions import MAX_BYTES, SubmitRequest, merged, validate
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.context import Context
from modelyard_gateway.http.errors import Refusal
from modelyard_gateway.submissions import quotas

_TRIES = 3
_INSPECT_TIMEOUT = 120


class ImportReport(BaseModel):
    submission_id: str
    imported: bool
    ignored: list[str]


async def submit(
    caller: Caller, request: SubmitRequest, replayed: State | None = None, idempotency_key: str | None = None
) -> str:
    context, request_id = caller.context, uuid.uuid4().hex
    if idempotency_key:
        request_id = hashlib.sha256(json.dumps([caller.key.developer_uid, idempotency_key]).encode()).hexdigest()
    event = _event(caller, request, replayed).model_copy(update={"request_id": request_id})
    _require_fit(event)
    async with quotas.turn_of(caller):
        version = await _next_version(context, event.model_repo)
        if earlier := context.projection.with_request_id(request_id):
            return _repeated(earlier, event)
        await quotas.require_room(caller, request.replicas, reward_repo=request.reward_repo)
        await _require_scorer(caller, request.reward_model)
        if request.hf_auth_token:
            is_lent = event.developer_uid != caller.key.developer_uid
            token = SubmissionToken(token=request.hf_auth_token, stored_at=time.time(), is_lent=is_lent)
            await context.broker.tokens.put(request_id, token)
        while not await _take(context, submission_id(event.model_repo, version), event):
            version += 1
    return submission_id(event.model_repo, version)


async def inspect(caller: Caller, request: SubmitRequest, manifest: bool = False) -> Verdict:
    version = await _next_version(caller.context, request.model_repo) if manifest else None
    question = InspectRequest(
        submission=_event(caller, request, None),
        hf_auth_token=request.hf_auth_token,
        manifest_for=submission_id(request.model_repo, version) if version else None,
    )
    answer = await caller.context.ask("uploader", INSPECT_SUBJECT, question, _INSPECT_TIMEOUT)
    verdict = Verdict.model_validate_json(answer.data)
    if verdict.error and "Modelyard-Fault" in (answer.headers or {}):
        raise ModelyardError(verdict.error.code, verdict.error.message, verdict.error.hint)
    return verdict


async def import_record(context: Context, fields: dict[str, Any]) -> ImportReport:
    name, event, ignored = imported_from(fields)
    _require_fit(event)
    if await context.broker.aliases.target(name):
        raise Refusal("id_taken", f"{name} is an alias, which the record would hide.", "Give it another submission_id.")
    is_new = await context.broker.events.append(name, event)
    found = (await context.broker.events.state(name)).get(Submitted)
    if not (found and found.imported and found.model_repo == event.model_repo):
        raise Refusal("id_taken", f"{name} is the id of another submission.", "Give the record another submission_id.")
    return ImportReport(submission_id=name, imported=is_new, ignored=ignored)


def _event(caller: Caller, request: SubmitRequest, replayed: State | None) -> Submitted:
    if kept := [name for name in (*ADMIN_FIELDS, "alias") if getattr(request, name)]:
        caller.require("admin", to=f"set {', '.join(kept)}")
    fields = request.as_given() | {"developer_uid": caller.key.developer_uid}
    if limit := caller.key.quota.max_parameters:
        fields["max_parameters"] = limit
    if request.hf_auth_token:
        fields.setdefault("private", True)
    if replayed:
        fields["replay_of"], first = replayed.submission_id, replayed.require(Submitted)
        # An admin's replay must not lend a developer's submission the admin's token and folders.
        if caller.key.developer_uid != first.developer_uid and set(kept).isdisjoint(ADMIN_FIELDS):
            fields |= first.model_dump(include={"developer_uid", "max_parameters"}, exclude_none=True)
    return Submitted(**fields)


def _require_fit(event: Submitted) -> None:
    if len(event.encode()) > MAX_BYTES:
        message = f"As JSON the submission has over {MAX_BYTES // 1024} KiB."
        raise Refusal("too_large", message, "Shorten its templates.")


async def _require_scorer(caller: Caller, name: str) -> None:
    if name != DEFAULT_REWARD:
        scorer = await caller.context.broker.aliases.state(name)
        if objection := objection_to(name, scorer if caller.key.sees(scorer) else fold(name, [])):
            raise objection


def _repeated(earlier: State, event: Submitted) -> str:
    first = earlier.require(Submitted)
    if (first.as_given(), first.replay_of) != (event.as_given(), event.replay_of):
        message = f"This Idempotency-Key was used for {earlier.submission_id}, which is another submission."
        raise Refusal("idempotency_key_reused", message, "Give each submission a key of its own.")
    return earlier.submission_id


async def _next_version(context: Context, model_repo: str) -> int:
    await context.projection.catch_up()
    return context.projection.highest_version(model_repo) + 1


async def _take(context: Context, candidate: str, event: Submitted) -> bool:
    """A repeat of this request, or a publish of ours that timed out, may have taken the id for us."""
    events = context.broker.events
    # A stray teardown for an id that was not yet in use would end the newcomer at once.
    if not (await events.state(candidate)).history:
        for attempt in range(1, _TRIES + 1):
            try:
                if await events.append(candidate, event):
                    return True
                break
            except nats.errors.TimeoutError:
                if attempt == _TRIES:
                    raise
    state = await events.state(candidate)
    found = state.get(Submitted)
    return found is not None and found.request_id == event.request_id and _repeated(state, event) == candidate


async def replay_of(caller: Caller, state: State, changes: dict[str, Any], same_revision: bool) -> SubmitRequest:
    submitted, uploaded = state.get(Submitted), state.get(Uploaded)
    if submitted is None:
        raise Refusal("not_replayable", f"{state.submission_id} was never a valid submission.", "Submit it anew.")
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
    elif submitted.request_id and (own := await caller.context.broker.tokens.get(submitted.request_id)):
        fields |= {"hf_auth_token": own.token} if caller.key.role == "admin" or not own.is_lent else {}
    return validate(merged(fields, changes))
