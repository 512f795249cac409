"""Routes for whoever runs the installation."""

from typing import Annotated

from fastapi import APIRouter, Path, Request
from pydantic import BaseModel, Field

from modelyard.broker.rows import Credential, Presence
from modelyard.domain.events import ADMIN
from modelyard.domain.sweep import SWEEP_SUBJECT, SweepReport, SweepRequest
from modelyard_gateway.context import Admitted, Context, read_json
from modelyard_gateway.errors import Refusal, broker_away

router = APIRouter()
_SWEEP_TIMEOUT = 300
CredentialName = Annotated[str, Path(pattern=r"^[a-z0-9_-]{1,64}$")]
Name = Annotated[str, Field(min_length=1, max_length=128)]


class NewCredential(BaseModel, extra="forbid"):
    token: str = Field(pattern=r"^[!-~]+$", max_length=512)
    organizations: list[Name] = Field(min_length=1, max_length=100)
    developers: list[Name] = Field(default=[ADMIN], min_length=1, max_length=1000)


@router.get("/healthz")
async def healthy() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/readyz")
async def ready(request: Request) -> dict[str, str]:
    context: Context = request.app.state.context
    if not context.broker.client.is_connected:
        raise broker_away()
    await context.broker.js.account_info()
    return {"status": "ok"}


@router.get("/workers")
async def list_workers(context: Admitted) -> list[Presence]:
    return list((await context.broker.workers.items()).values())


@router.post("/sweep")
async def sweep(context: Admitted, request: Request) -> SweepReport:
    answer = await context.ask("reaper", SWEEP_SUBJECT, await read_json(request, SweepRequest), _SWEEP_TIMEOUT)
    return SweepReport.model_validate_json(answer.data)


@router.get("/credentials")
async def list_credentials(context: Admitted) -> dict[str, dict[str, list[str]]]:
    return {name: row.model_dump(exclude={"token"}) for name, row in (await context.broker.credentials.items()).items()}


@router.put("/credentials/{name}")
async def store_credential(context: Admitted, name: CredentialName, request: Request) -> dict[str, str]:
    await context.broker.credentials.put(name, Credential(**(await read_json(request, NewCredential)).model_dump()))
    return {"name": name}


@router.delete("/credentials/{name}")
async def remove_credential(context: Admitted, name: CredentialName) -> dict[str, str]:
    if not await context.broker.credentials.delete(name):
        raise Refusal("not_found", f"There is no credential {name!r}.", "See `modelyard credentials list`.")
    return {"name": name}
