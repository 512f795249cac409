"""Moves an alias: to a submission that an admin names, or back to its previous holder."""

import asyncio
import time

from modelyard.broker.buckets.aliases import Alias
from modelyard.broker.protection import PROTECTION_LOCK
from modelyard.domain.submissions.events import Failed, Submitted
from modelyard.domain.submissions.state import State
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.http.errors import Refusal, no_alias_for_a_selftest, require_no_twin
from modelyard_gateway.submissions.resubmit import resubmit_request
from modelyard_gateway.submissions.submit import submit_model

_POLL = 0.25
_WAKE_PATIENCE = 20


async def alias_named(caller: Caller, name: str) -> Alias:
    alias = await caller.context.buckets.aliases.get(name)
    if alias is None or not caller.key.sees(await caller.context.broker.events.state(alias.submission_id)):
        raise Refusal("not_found", f"There is no alias {name[:80]!r}.", "See `modelyard alias`.")
    return alias


async def wake_first(caller: Caller, name: str, target: str) -> None:
    """The chats of an alias must not wait for a sleeping model, so it is woken before the alias moves."""
    context, state = caller.context, await caller.readable(target)
    if state.takes_requests and await context.buckets.aliases.target(name):
        await context.models.waking.endpoints(state.submission_id, min(_WAKE_PATIENCE, context.settings.chat_timeout))


async def move(caller: Caller, name: str, target: str, by: str) -> State:
    """Returns the target's state. The alias has moved only if that takes requests."""
    context = caller.context
    async with context.buckets.locks.held(PROTECTION_LOCK):
        state = await caller.readable(target)
        require_no_twin(state)
        if state.is_selftest:
            raise no_alias_for_a_selftest()
        if state.takes_requests:
            await context.buckets.aliases.move(name, state, by)
            # An admin has chosen this model, so no promotion is held for it and no teardown is pending.
            settled = dict.fromkeys(("promotion_held", "replaced_by", "kept_until"))
            await context.buckets.overrides.change(
                state.submission_id, lambda old: old and old.model_copy(update=settled)
            )
            context.broker.journal.write(state.submission_id, "INFO", f"The alias {name} now names it")
    return state


async def roll_back(caller: Caller, name: str) -> tuple[str, str]:
    """Returns the previous holder, and the submission that serves in its place: itself, or a new copy of it."""
    context = caller.context
    async with context.buckets.locks.held(f"rollback/{name[:64]}"):
        previous = (await alias_named(caller, name)).previous
        if previous is None:
            hint = f"`modelyard alias {name} --history` lists its models. Resubmit one with the same revision."
            raise Refusal("no_previous_holder", f"{name} has never named another model.", hint)
        endpoints, state = await context.buckets.endpoints.get(previous), await caller.readable(previous)
        # A copy of a sleeping model wakes its engine, and gets the alias only when it serves.
        if not (endpoints and endpoints.sleep) and (await move(caller, name, previous, "rollback")).takes_requests:
            return previous, previous
        return previous, await _copy_on_its_way(caller, name, previous) or await _submit_copy(caller, name, state)


async def wait_for_rollback(caller: Caller, name: str, submission_id: str, seconds: float) -> bool:
    """Whether the alias names that submission and its engine answers. Raises if the submission has ended."""
    context, deadline = caller.context, time.monotonic() + seconds
    while True:
        state = await context.broker.events.state(submission_id)
        if not state.live:
            cause = f" {failed.message}" if (failed := state.get(Failed)) else ""
            hint = f"{name} has not moved. See `modelyard logs {submission_id}`."
            raise Refusal("not_serving", f"The rollback's submission, {submission_id}, is {state.status}.{cause}", hint)
        has_moved = await context.buckets.aliases.target(name) == submission_id
        if has_moved and await context.models.routing.urls(submission_id):
            return True
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(_POLL)


async def _copy_on_its_way(caller: Caller, name: str, previous: str) -> str | None:
    """From an earlier call, so that repeating a rollback that has not finished starts no second engine."""
    await caller.context.projection.catch_up()
    for state in caller.context.projection.live():
        if (asked := state.get(Submitted)) and (asked.rollback, asked.alias, asked.artifact_of) == (
            True,
            name,
            previous,
        ):
            return state.submission_id
    return None


async def _submit_copy(caller: Caller, name: str, previous: State) -> str:
    request = await resubmit_request(caller, previous, {"alias": name}, same_revision=True)
    return await submit_model(caller, request, previous, artifact_of=previous.submission_id, rollback=True)
