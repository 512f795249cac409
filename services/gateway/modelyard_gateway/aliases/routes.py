"""Routes that list, move and remove aliases."""

from fastapi import APIRouter
from pydantic import BaseModel

from modelyard.domain.submissions.ids import checked_alias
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
    state = await caller.readable(target.submission_id)
    if not state.takes_requests:
        hint = "An alias can name only a deployed submission. `submit --alias` moves it when the model is ready."
        raise Refusal("not_serving", f"{state.submission_id} is {state.status}.", hint)
    await caller.context.buckets.aliases.move(name, state)
    caller.context.broker.journal.write(state.submission_id, "INFO", f"The alias {name} now names it")
    return MovedAlias(name=name, submission_id=state.submission_id)


@router.delete("/{name}")
async def remove_alias(caller: Admin, name: str) -> RemovedAlias:
    """Remove an alias. Its model stays."""
    aliases = caller.context.buckets.aliases
    if not (await aliases.target(name) and await aliases.remove(name)):
        raise Refusal("not_found", f"There is no alias {name[:80]!r}.", "See `modelyard alias`.")
    return RemovedAlias(name=name)
