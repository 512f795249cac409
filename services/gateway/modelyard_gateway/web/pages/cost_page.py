"""What the submissions cost. It is not updated by itself, because a long period takes a while to read."""

from datetime import UTC, datetime, timedelta
from typing import Literal, get_args

from fastapi import APIRouter, Request, Response

from modelyard.domain.durations import seconds_in
from modelyard_gateway.engines.costs import Grouping, cost_report
from modelyard_gateway.http.bodies import Route
from modelyard_gateway.web.auth import AdminOrDeveloper
from modelyard_gateway.web.rendering import render

router = APIRouter(prefix="/ui", route_class=Route)
Period = Literal["1h", "1d", "7d", "30d"]
_SHOWN = 100


@router.get("/cost")
async def show(
    visitor: AdminOrDeveloper, request: Request, since: Period = "1d", by: Grouping = "submission"
) -> Response:
    report = await cost_report(visitor, by, datetime.now(UTC) - timedelta(seconds=seconds_in(since) or 0), None)
    choices = {"periods": get_args(Period), "groupings": get_args(Grouping)}
    return render(request, "cost.html", report=report, since=since, shown=_SHOWN, **choices)
