"""Routes that scale, pin, deactivate or tear down a submission."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel

from modelyard.broker.protection import PROTECTION_LOCK
from modelyard.domain.submissions.overrides import Overrides
from modelyard.domain.submissions.record import Status
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import Replicas
from modelyard_gateway.auth.roles import Admin, AdminOrDeveloper, Caller
from modelyard_gateway.http.bodies import JsonBody, Route
from modelyard_gateway.http.errors import Refusal, require_no_twin
from modelyard_gateway.lifecycle.teardown import request_deactivation, request_teardown
from modelyard_gateway.submissions import quotas

router = APIRouter(prefix="/models", tags=["Submissions"], route_class=Route)
Force = Annotated[bool, Query(description="Even if it is a scorer that is in use.")]


class Scale(BaseModel, extra="forbid"):
    replicas: Replicas


class Pin(BaseModel, extra="forbid"):
    pinned: bool = True


class Scaled(BaseModel):
    submission_id: str
    replicas: int


class Pinned(BaseModel):
    submission_id: str
    pinned: bool


class Ended(BaseModel):
    submission_id: str
    status: Status
    warning: str | None = None


@router.post("/{submission_id}/scale")
async def scale(caller: AdminOrDeveloper, submission_id: str, change: JsonBody[Scale]) -> Scaled:
    """Change a live submission's replicas."""
    state = await _live(caller, submission_id)
    async with quotas.quota_lock(caller):
        await quotas.require_quota(caller, change.replicas, of=state.submission_id)
        await _override(caller, state, change)
    return Scaled(submission_id=state.submission_id, replicas=change.replicas)


@router.post("/{submission_id}/pin")
async def pin(caller: Admin, submission_id: str, change: JsonBody[Pin] = Pin()) -> Pinned:
    """Keep a live submission from failing and from being retired."""
    async with caller.context.buckets.locks.held(PROTECTION_LOCK):
        state = await _live(caller, submission_id)
        await _override(caller, state, change)
    return Pinned(submission_id=state.submission_id, pinned=change.pinned)


async def _live(caller: Caller, name: str) -> State:
    state = await caller.own(name)
    require_no_twin(state)
    if not state.live:
        raise Refusal("not_serving", f"{state.submission_id} is {state.status}, so it has no engines.", "Resubmit it.")
    return state


async def _override(caller: Caller, state: State, change: Scale | Pin) -> None:
    context, fields = caller.context, change.model_dump()
    await context.buckets.overrides.change(
        state.submission_id, lambda old: (old or Overrides()).model_copy(update=fields)
    )
    context.broker.journal.write(
        state.submission_id, "INFO", ", ".join(f"Set {key} to {fields[key]}" for key in fields)
    )


@router.post("/{submission_id}/deactivate")
@router.get("/{submission_id}/deactivate", name="deactivate_by_get")
async def deactivate(caller: AdminOrDeveloper, submission_id: str, reason: str = "", force: Force = False) -> Ended:
    """Refuse its chats and cancel unfinished stages. It is torn down after a grace period."""
    return await _status(caller, await request_deactivation(caller, submission_id, reason, force))


@router.post("/{submission_id}/teardown")
@router.get("/{submission_id}/teardown", name="teardown_by_get")
async def teardown(caller: AdminOrDeveloper, submission_id: str, reason: str = "", force: Force = False) -> Ended:
    """Remove its engines and all else that it holds. This is final."""
    return await _status(caller, await request_teardown(caller, submission_id, reason, force))


async def _status(caller: Caller, submission_id: str) -> Ended:
    names = [
        name for name, target in (await caller.context.buckets.aliases.targets()).items() if target == submission_id
    ]
    warning = (
        f"Chats with {' and '.join(names)} now fail. Move the alias, or use `modelyard rollback`." if names else None
    )
    return Ended(submission_id=submission_id, status=(await caller.readable(submission_id)).status, warning=warning)
