"""A key's quota of live submissions."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from modelyard.domain.submissions.events import Submitted
from modelyard.domain.submissions.overrides import wanted_replicas
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.http.errors import Refusal


@asynccontextmanager
async def quota_lock(caller: Caller) -> AsyncIterator[None]:
    """Between counting and adding, no other gateway adds for this developer."""
    if caller.key.quota.max_live is None:
        yield
    else:
        async with caller.context.buckets.locks.held(f"quota/{caller.key.developer_uid}"):
            yield


def twin_for(submission_id: str) -> str:
    """The place that a measurement of fidelity holds, from when it is asked for until it has ended."""
    return f"a twin for {submission_id}"


async def require_quota(caller: Caller, replicas: int, of: str | None = None, reward_repo: str | None = None) -> None:
    """For a new submission, or for the one named. Counted by developer, so a second key gives no more."""
    context, limit = caller.context, caller.key.quota.max_live
    if limit is None:
        return
    await context.projection.catch_up()
    held: dict[str, int] = {}
    repos, scorers = set(), set()
    measured = {one.submission_id for one in await context.buckets.measurements.queued()}
    # A deactivated one keeps its engines until its teardown.
    for state in (state for state in map(context.projection.state, context.projection.unsettled()) if not state.ended):
        if (submitted := state.get(Submitted)) and submitted.developer_uid == caller.key.developer_uid:
            if state.is_twin:
                continue
            if state.live and (state.submission_id in measured or (submitted.fidelity and state.due)):
                held[twin_for(state.submission_id)] = 1
            overrides = await context.buckets.overrides.get(state.submission_id)
            held[state.submission_id] = wanted_replicas(submitted, overrides)
            repos |= {submitted.model_repo} if state.live and submitted.revision == "main" else set()
            scorers |= {submitted.reward_repo} if submitted.reward_repo and state.due == "upload" else set()
    held |= {f"a scorer of {repo}": 1 for repo in scorers - repos}
    added = replicas - held.get(of or "", 0) + bool(reward_repo and reward_repo not in repos | scorers)
    if added > 0 and sum(held.values()) + added > limit:
        names = f" ({', '.join(list(held)[:5])}{', ...' if len(held) > 5 else ''})" if held else ""
        message = (
            f"This key's quota is {limit} live submissions, with each replica counted. "
            f"{caller.key.developer_uid} has {sum(held.values())}{names}, and this would add {added}."
        )
        raise Refusal("quota_exceeded", message, "Tear one down, or ask an admin for more.")
