"""Routes for the operator: probes, workers, sweeps and stored Hub tokens."""

from typing import Annotated, Literal

from fastapi import APIRouter, Path, Request
from pydantic import BaseModel, Field

from modelyard.broker.buckets.rows import Credential, Presence
from modelyard.broker.rpc.sweep import SWEEP_SUBJECT, SweepReport, SweepRequest
from modelyard.domain.submissions.events import ADMIN
from modelyard.errors import OperatorError
from modelyard_gateway.auth.roles import Admin
from modelyard_gateway.context import Context
from modelyard_gateway.http.bodies import JsonBody, Route
from modelyard_gateway.http.errors import Refusal, broker_unavailable
from modelyard_gateway.submissions.hub_tokens import store_token

router = APIRouter(tags=["Operating"], route_class=Route)
_SWEEP_TIMEOUT = 300
CredentialName = Annotated[str, Path(pattern=r"^[a-z0-9_-]{1,64}$")]
Name = Annotated[str, Field(min_length=1, max_length=128)]


class NewCredential(BaseModel, extra="forbid"):
    token: str = Field(pattern=r"^[!-~]+$", max_length=512)
    organizations: list[Name] = Field(min_length=1, max_length=100)
    developers: list[Name] = Field(default=[ADMIN], min_length=1, max_length=1000)


class CredentialUse(BaseModel):
    organizations: list[str]
    developers: list[str]


class ChangedCredential(BaseModel):
    name: str


class Probe(BaseModel):
    status: Literal["ok"] = "ok"


@router.get("/healthz")
async def healthy() -> Probe:
    """The process runs."""
    return Probe()


@router.get("/readyz")
async def ready(request: Request) -> Probe:
    """NATS answers, the gateway has read the log, and it can get the tokenizers of the serving models."""
    context: Context = request.app.state.context
    if not context.broker.client.is_connected:
        raise broker_unavailable()
    await context.broker.js.account_info()
    if not context.knows_routes:
        raise OperatorError("starting", "The gateway is reading the event log.", "With a new home that takes a while.")
    if problem := context.health.problem:
        serving = (state for state in context.projection.live() if state.takes_requests)
        if not all(map(context.models.has_tokenizer, serving)):
            raise OperatorError(problem.code, problem.message, problem.hint)
    return Probe()


@router.get("/workers")
async def list_workers(caller: Admin) -> list[Presence]:
    """Every running process of a service, and why it takes no work if it does not."""
    return list((await caller.context.buckets.workers.items()).values())


@router.post("/sweep")
async def sweep(caller: Admin, asked: JsonBody[SweepRequest] = SweepRequest()) -> SweepReport:
    """Have the reaper sweep now."""
    answer = await caller.context.ask("reaper", SWEEP_SUBJECT, asked, _SWEEP_TIMEOUT)
    return SweepReport.model_validate_json(answer.data)


@router.get("/credentials")
async def list_credentials(caller: Admin) -> dict[str, CredentialUse]:
    """The stored Hub tokens, without the tokens."""
    rows = await caller.context.buckets.credentials.items()
    return {
        name: CredentialUse(organizations=row.organizations, developers=row.developers) for name, row in rows.items()
    }


@router.put("/credentials/{name}")
async def store_credential(caller: Admin, name: CredentialName, new: JsonBody[NewCredential]) -> ChangedCredential:
    """Store a Hub token for these organizations' repos, on behalf of these developers."""
    await store_token(caller.context, caller.context.buckets.credentials, name, Credential(**new.model_dump()))
    return ChangedCredential(name=name)


@router.delete("/credentials/{name}")
async def remove_credential(caller: Admin, name: CredentialName) -> ChangedCredential:
    """Delete a stored Hub token."""
    if not await caller.context.buckets.credentials.delete(name):
        raise Refusal("not_found", f"There is no credential {name!r}.", "See `modelyard credentials list`.")
    return ChangedCredential(name=name)
