"""Routes that list, move, roll back and remove aliases."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel

from modelyard.broker.buckets.aliases import Move
from modelyard.domain.submissions.ids import checked_alias
from modelyard_gateway.aliases import moves
from modelyard_gateway.auth.roles import Admin, AdminOrDeveloper
from modelyard_gateway.http.bodies import JsonBody, Route
from modelyard_gateway.http.errors import Refusal

router = APIRouter(prefix="/aliases", tags=["Aliases"], route_class=Route)


class Target(BaseModel, extra="forbid"):
    submission_id: str


class MovedAlias(BaseModel):
    name: str
    submission_id: str


class RemovedAlias(BaseModel):
    name: str


class RolledBack(BaseModel):
    name: str
    previous: str
    submission_id: str
    """The previous holder itself if it was still running, or else a new submission with its weights and recipe."""
    serving: bool


@router.get("")
async def list_aliases(caller: AdminOrDeveloper) -> dict[str, str]:
    """Each alias with the id that it names."""
    projection, targets = caller.context.projection, await caller.context.buckets.aliases.targets()
    await projection.catch_up()
    return {name: target for name, target in targets.items() if caller.key.sees(projection.state(target))}


@router.put("/{name}")
async def move_alias(caller: Admin, name: str, target: JsonBody[Target]) -> MovedAlias:
    """Make or move an alias, in one step."""
    try:
        checked_alias(name)
    except ValueError as error:
        raise Refusal("invalid_request", f"An alias {error}.", "Choose another name.") from None
    await moves.wake_first(caller, name, target.submission_id)
    state = await moves.move(caller, name, target.submission_id, caller.key.name)
    if not state.takes_requests:
        hint = "An alias can name only a deployed submission. Submit a model with the alias to move it when ready."
        raise Refusal("not_serving", f"{state.submission_id} is {state.status}.", hint)
    return MovedAlias(name=name, submission_id=state.submission_id)


@router.get("/{name}/history")
async def read_alias_history(caller: AdminOrDeveloper, name: str) -> list[Move]:
    """Its last 100 moves, the newest first. Moves to other developers' private models are left out."""
    projection, alias = caller.context.projection, await moves.alias_named(caller, name)
    await projection.catch_up()
    return [move for move in reversed(alias.history) if caller.key.sees(projection.state(move.submission_id))]


@router.post("/{name}/rollback")
async def roll_back(
    caller: Admin,
    name: str,
    wait: Annotated[float, Query(ge=0, le=3600, description="Seconds to wait for the model to serve.")] = 300,
) -> RolledBack:
    """Put the previous holder's exact weights and recipe back. The present holder keeps running."""
    previous, submission_id = await moves.roll_back(caller, name)
    serving = await moves.wait_for_rollback(caller, name, submission_id, wait)
    return RolledBack(name=name, previous=previous, submission_id=submission_id, serving=serving)


@router.delete("/{name}")
async def remove_alias(caller: Admin, name: str) -> RemovedAlias:
    """Remove an alias and its history. Its model stays."""
    aliases = caller.context.buckets.aliases
    if not (await aliases.target(name) and await aliases.remove(name)):
        raise Refusal("not_found", f"There is no alias {name[:80]!r}.", "See `modelyard alias`.")
    return RemovedAlias(name=name)
