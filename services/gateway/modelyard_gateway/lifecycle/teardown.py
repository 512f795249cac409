"""Deactivating a submission, and asking for its teardown."""

from modelyard.domain.submissions.events import Deactivated, TeardownRequested, Uploaded
from modelyard.domain.submissions.scorers import users_of
from modelyard.domain.submissions.state import State
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.http.errors import Refusal

_MAX_REASON = 1000
_SHOWN = 5


async def request_deactivation(caller: Caller, name: str, reason: str, force: bool) -> str:
    state = await _to_be_ended(caller, name, force)
    if state.live:
        event = Deactivated(by=caller.key.name, reason=reason[:_MAX_REASON])
        await caller.context.broker.events.append(state.submission_id, event)
    return state.submission_id


async def request_teardown(caller: Caller, name: str, reason: str, force: bool) -> str:
    state = await _to_be_ended(caller, name, force)
    if state.status != "torndown":
        event = TeardownRequested(by=caller.key.name, reason=reason[:_MAX_REASON])
        await caller.context.broker.events.append(state.submission_id, event)
    return state.submission_id


async def _to_be_ended(caller: Caller, name: str, force: bool) -> State:
    context, state = caller.context, await caller.own(name)
    uploaded = state.get(Uploaded)
    if state.live and not force and (uploaded is None or uploaded.kind == "scorer"):
        await context.projection.catch_up()
        aliases, live = await context.buckets.aliases.targets(), context.projection.live()
        if users := users_of(state, live, aliases, context.settings.operators_scorers):
            hidden = {one.submission_id for one in live if not caller.key.sees(one)}
            shown = ["a private submission" if user in hidden else user for user in users[:_SHOWN]]
            more = f" and {len(users) - _SHOWN} more" if len(users) > _SHOWN else ""
            message = f"{state.submission_id} is the scorer of {', '.join(shown)}{more}."
            raise Refusal(
                "scorer_in_use", message, "Tear those down first, or use force to leave them without this scorer."
            )
    return state
