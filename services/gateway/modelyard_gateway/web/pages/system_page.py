"""The installation, for its admins."""

from fastapi import APIRouter, Request, Response

from modelyard_gateway.admin.overview import overview_of
from modelyard_gateway.http.bodies import Route
from modelyard_gateway.web.auth import Admin
from modelyard_gateway.web.rendering import render

router = APIRouter(prefix="/ui", route_class=Route)


@router.get("/system")
async def show(visitor: Admin, request: Request) -> Response:
    return render(request, "system.html", overview=await overview_of(visitor.context))
