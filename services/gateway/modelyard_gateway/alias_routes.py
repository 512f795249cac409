"""Routes that name submissions."""

from fastapi import APIRouter, Request
from pydantic import BaseModel

from modelyard.domain.ids import checked_alias
from modelyard_gateway.context import Admitted, read_json
from modelyard_gateway.errors import Refusal

router = APIRouter(prefix="/aliases")


class Target(BaseModel, extra="forbid"):
    submission_id: str


@router.get("")
async def list_aliases(context: Admitted) -> dict[str, str]:
    return await context.broker.aliases.targets()


@router.put("/{name}")
async def move_alias(context: Admitted, name: str, request: Request) -> dict[str, str]:
    try:
        checked_alias(name)
    except ValueError as error:
        raise Refusal("invalid_request", f"An alias {error}.", "Choose another name.") from None
    state = await context.state((await read_json(request, Target)).submission_id)
    if state.status != "deployed" or not state.wants("restore"):
        hint = "An alias names only what serves. `submit --alias` moves one when its model is ready."
        raise Refusal("not_serving", f"{state.submission_id} is {state.status}.", hint)
    await context.broker.aliases.move(name, state)
    context.broker.journal.write(state.submission_id, "info", f"The alias {name} now names it")
    return {"name": name, "submission_id": state.submission_id}


@router.delete("/{name}")
async def remove_alias(context: Admitted, name: str) -> dict[str, str]:
    if not (await context.broker.aliases.target(name) and await context.broker.aliases.remove(name)):
        raise Refusal("not_found", f"There is no alias {name[:80]!r}.", "See `modelyard alias`.")
    return {"name": name}
