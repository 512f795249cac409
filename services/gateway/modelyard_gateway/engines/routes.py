"""Routes that read the engines and their cost, and put an engine to sleep."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query

from modelyard.broker.rpc.engines import ENGINE_SUBJECT, EngineAnswer, EngineReport, EngineRequest
from modelyard.errors import ModelyardError
from modelyard_gateway.auth.roles import Admin, AdminOrDeveloper, Caller
from modelyard_gateway.engines.costs import CostReport, Grouping, cost_report
from modelyard_gateway.engines.listing import EngineSummary, engines_for
from modelyard_gateway.http.bodies import Route

router = APIRouter(tags=["Engines"], route_class=Route)
_DEPLOYER_TIMEOUT = 60


@router.get("/engines")
async def list_engines(caller: AdminOrDeveloper) -> list[EngineSummary]:
    """Each engine with its memory and its users. A developer gets those with a user that they may see."""
    return await engines_for(caller.context, caller.key)


@router.get("/engines/{engine_id}")
async def read_engine(caller: Admin, engine_id: str) -> EngineReport:
    """What an engine runs on, and the memory that it uses beside the memory that was reserved for it."""
    return await _ask_deployer(caller, EngineRequest(engine_id=engine_id))


@router.post("/engines/{engine_id}/sleep")
async def sleep(caller: Admin, engine_id: str) -> EngineReport:
    """Put an engine to sleep now. It finishes its chats first, and the next one wakes it."""
    return await _ask_deployer(caller, EngineRequest(engine_id=engine_id, sleep=True))


@router.get("/cost")
async def read_cost(
    caller: AdminOrDeveloper,
    since: Annotated[datetime | None, Query(description="UTC unless it has a zone. Unset: a day before until.")] = None,
    until: Annotated[datetime | None, Query(description="Unset: now.")] = None,
    by: Grouping = "submission",
) -> CostReport:
    """What the submissions cost in a period. A developer gets their own."""
    return await cost_report(caller, by, since, until)


async def _ask_deployer(caller: Caller, request: EngineRequest) -> EngineReport:
    await caller.readable(request.engine_id)
    message = await caller.context.ask("deployer", ENGINE_SUBJECT, request, _DEPLOYER_TIMEOUT)
    answer = EngineAnswer.validate_json(message.data)
    if not isinstance(answer, EngineReport):
        raise ModelyardError(answer.code, answer.message, answer.hint)
    return answer
