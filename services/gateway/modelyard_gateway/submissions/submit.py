"""Giving a submission its id and putting it in the log."""

import hashlib
import json
import time
import uuid
from contextlib import nullcontext
from typing import Any

import nats.errors

from modelyard.broker.buckets.rows import SubmissionToken
from modelyard.broker.protection import PROTECTION_LOCK
from modelyard.domain.submissions.events import Submitted
from modelyard.domain.submissions.ids import submission_id
from modelyard.domain.submissions.scorers import scorer_error
from modelyard.domain.submissions.state import State, fold
from modelyard.domain.submissions.submission import ADMIN_FIELDS, DEFAULT_REWARD, MAX_BYTES
from modelyard.errors import OperatorError
from modelyard.parsing.submissions import SubmitRequest
from modelyard.system.disk import lack_of_space
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.context import Context
from modelyard_gateway.datasets.lookup import dataset_to_judge, require_calibration
from modelyard_gateway.http.errors import Refusal
from modelyard_gateway.judges.lookup import judge_for
from modelyard_gateway.submissions import quotas
from modelyard_gateway.submissions.hub_tokens import store_token

_TRIES = 3


async def submit_model(
    caller: Caller,
    request: SubmitRequest,
    replayed: State | None = None,
    idempotency_key: str | None = None,
    **own_fields: object,
) -> str:
    """`own_fields` are fields of the event that only the gateway sets."""
    context, request_id = caller.context, uuid.uuid4().hex
    if idempotency_key:
        request_id = hashlib.sha256(json.dumps([caller.key.developer_uid, idempotency_key]).encode()).hexdigest()
    event = submitted_event(caller, request, replayed).model_copy(update={"request_id": request_id, **own_fields})
    event = await checked_event(caller, event)
    has_scorer = request.reward_repo or request.reward_model != DEFAULT_REWARD
    async with quotas.quota_lock(caller), context.buckets.locks.held(PROTECTION_LOCK) if has_scorer else nullcontext():
        version = await next_version(context, event.model_repo)
        if earlier := context.projection.with_request_id(request_id):
            return _repeated(earlier, event)
        await require_quota_and_scorer(caller, event)
        if request.hf_auth_token:
            is_lent = event.developer_uid != caller.key.developer_uid
            token = SubmissionToken(token=request.hf_auth_token, stored_at=time.time(), is_lent=is_lent)
            await store_token(context, context.buckets.tokens, request_id, token)
        while not await _take(context, submission_id(event.model_repo, version), event):
            version += 1
    return submission_id(event.model_repo, version)


async def checked_event(caller: Caller, event: Submitted) -> Submitted:
    """With its judge resolved. Checks that need no lock belong here, where `inspect` makes them too."""
    if gate := event.evaluate:
        judge = await judge_for(caller, gate.judge)
        await dataset_to_judge(caller, gate.dataset, judge, gate.criteria)
        event = event.model_copy(update={"resolved_judge": judge})
    await require_calibration(caller, event)
    require_within_size(event)
    await _require_able_to_run(caller.context, event)
    return event


async def require_quota_and_scorer(caller: Caller, event: Submitted) -> None:
    await quotas.require_quota(caller, event.replicas + event.fidelity, reward_repo=event.reward_repo)
    if (name := event.reward_model) != DEFAULT_REWARD:
        scorer = await caller.context.buckets.aliases.state(name)
        if objection := scorer_error(name, scorer if caller.key.sees(scorer) else fold(name, [])):
            raise objection


async def _require_able_to_run(context: Context, event: Submitted) -> None:
    if full := lack_of_space(context.settings.home):
        raise full
    if event.needed_version > 1:
        await require_upgraded(context)


async def require_upgraded(context: Context) -> None:
    """A worker from before version 2 does not leave a newer event alone, but fails the submission."""
    if older := await context.older_services(2):
        message = f"This request needs a newer release than some processes run: {', '.join(older)}."
        raise OperatorError("upgrade_unfinished", message, "Finish the upgrade, and try again.")


def submitted_event(caller: Caller, request: SubmitRequest, replayed: State | None) -> Submitted:
    if kept := [name for name in (*ADMIN_FIELDS, "alias") if getattr(request, name)]:
        caller.require("admin", to=f"set {', '.join(kept)}")
    fields: dict[str, Any] = request.as_given() | {"developer_uid": caller.key.developer_uid}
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


def require_within_size(event: Submitted) -> None:
    if len(event.encode()) > MAX_BYTES:
        message = f"As JSON the submission has over {MAX_BYTES // 1024} KiB."
        raise Refusal("too_large", message, "Shorten its templates.")


def _repeated(earlier: State, event: Submitted) -> str:
    first = earlier.require(Submitted)
    if (first.as_given(), first.replay_of) != (event.as_given(), event.replay_of):
        message = f"This Idempotency-Key was used for {earlier.submission_id}, which is another submission."
        raise Refusal("idempotency_key_reused", message, "Give each submission a key of its own.")
    return earlier.submission_id


async def next_version(context: Context, model_repo: str) -> int:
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
