"""Checking what an evaluation asks for, and handing it to the evaluator."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from modelyard.domain.evaluations.evaluation import Evaluation, NewEvaluation
from modelyard.domain.submissions.events import Failed, Uploaded
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.datasets.lookup import dataset_to_judge
from modelyard_gateway.http.errors import Refusal, require_no_twin
from modelyard_gateway.judges.lookup import judge_for


async def create_evaluation(caller: Caller, asked: NewEvaluation) -> Evaluation:
    """Aliases are resolved now, so that moving one later changes no evaluation."""
    candidates = await _distinct_models(caller, asked.models)
    baseline = await _chat_model(caller, asked.baseline) if asked.baseline else candidates[0]
    judge, criteria = await judge_for(caller, asked.judge), (asked.criteria or "").strip() or None
    dataset = await dataset_to_judge(caller, asked.dataset, judge, criteria)
    evaluation = Evaluation(
        evaluation_id=f"eval-{secrets.token_hex(5)}",
        developer_uid=caller.key.developer_uid,
        created=datetime.now(UTC),
        dataset=dataset,
        models=candidates if baseline in candidates else [baseline, *candidates],
        baseline=baseline,
        baseline_is_candidate=baseline in candidates,
        judge=judge,
        criteria=criteria,
        all=asked.all,
        tolerance=asked.tolerance,
    )
    async with _within_quota(caller):
        return await caller.context.buckets.evaluations.create(evaluation)


async def _distinct_models(caller: Caller, names: list[str]) -> list[str]:
    given_as: dict[str, str] = {}
    for name in names:
        if (found := await _chat_model(caller, name)) in given_as:
            how = "" if given_as[found] == name else f", as {given_as[found]} and as {name}"
            raise Refusal("invalid_request", f"The model {found} is given twice{how}.", "Give each model once.")
        given_as[found] = name
    return list(given_as)


async def _chat_model(caller: Caller, name: str) -> str:
    """It may still be on its way. The evaluator then waits for it."""
    state = await caller.readable(name)
    require_no_twin(state)
    if not state.live:
        cause = f" ({failed.code}): {failed.message}" if (failed := state.get(Failed)) else "."
        raise Refusal("not_serving", f"{state.submission_id} is {state.status}{cause}", "Resubmit it, or leave it out.")
    if (uploaded := state.get(Uploaded)) and uploaded.kind != "chat":
        message = f"{state.submission_id} is a scorer, which writes no replies."
        raise Refusal("not_a_chat_model", message, "To judge with it, name it as the judge.")
    return state.submission_id


@asynccontextmanager
async def _within_quota(caller: Caller) -> AsyncIterator[None]:
    """Counted by developer. Between counting and adding, no other gateway adds for this one."""
    buckets, owner, limit = caller.context.buckets, caller.key.developer_uid, caller.key.quota.max_evaluations
    if limit is None:
        yield
        return
    async with buckets.locks.held(f"evaluation-quota/{owner}"):
        held = [one for one in await buckets.evaluations.all() if one.is_open and one.developer_uid == owner]
        if len(held) >= limit:
            message = f"This key's quota of unfinished evaluations is {limit}, and {owner} has {len(held)}."
            hint = "Wait for one, cancel one (on its page, or `modelyard evaluations cancel`), or ask for more."
            raise Refusal("quota_exceeded", message, hint)
        yield
