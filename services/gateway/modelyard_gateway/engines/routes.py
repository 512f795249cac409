"""Routes that read the engines and their cost."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query

from modelyard_gateway.auth.roles import AdminOrDeveloper
from modelyard_gateway.engines.costs import CostReport, Grouping, cost_report
from modelyard_gateway.engines.listing import EngineSummary, engines_for
from modelyard_gateway.http.bodies import Route

router = APIRouter(tags=["Engines"], route_class=Route)


@router.get("/engines")
async def list_engines(caller: AdminOrDeveloper) -> list[EngineSummary]:
    """Each engine with its memory and its users. A developer gets those with a user that they may see."""
    return await engines_for(caller.context, caller.key)


@router.get("/cost")
async def read_cost(
    caller: AdminOrDeveloper,
    since: Annotated[datetime | None, Query(description="UTC unless it has a zone. Unset: a day before until.")] = None,
    until: Annotated[datetime | None, Query(description="Unset: now.")] = None,
    by: Grouping = "submission",
) -> CostReport:
    """What the submissions cost in a period. A developer gets their own."""
    return await cost_report(caller, by, since, until)
