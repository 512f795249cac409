"""The external judges, which an admin adds and removes. A judge's key never comes back to the browser."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import ValidationError

from modelyard.domain.validation_messages import validation_message
from modelyard.errors import ModelyardError
from modelyard_gateway.http.bodies import Route
from modelyard_gateway.http.errors import Refusal
from modelyard_gateway.judges import routes as judge_routes
from modelyard_gateway.judges.routes import NewJudge
from modelyard_gateway.web.auth import Admin, Visitor
from modelyard_gateway.web.rendering import render

router = APIRouter(prefix="/ui/judges", route_class=Route)
_LIMITS = {name: str(NewJudge.model_fields[name].default) for name in ("max_calls", "concurrency")}


@router.get("")
async def show(visitor: Admin, request: Request) -> Response:
    return await _page(visitor, request, _LIMITS)


@router.post("")
async def add(visitor: Admin, request: Request) -> Response:
    name = visitor.form.get("name", "").strip()
    try:
        if "replace" not in visitor.form and name in await visitor.context.buckets.judges.items():
            hint = "Choose another name, or allow it to be replaced."
            raise Refusal("invalid_request", f"There is already a judge named {name}.", hint)
        await judge_routes.add_judge(visitor, name, _asked(visitor.form))
    except ModelyardError as error:
        return await _page(visitor, request, visitor.form | {"key": ""}, error)
    return RedirectResponse("/ui/judges", 303)


@router.get("/remove")
async def confirm_removal(visitor: Admin, request: Request, name: str) -> Response:
    return render(request, "remove_judge.html", name=name[:80])


@router.post("/remove")
async def remove(visitor: Admin, name: str) -> Response:
    await judge_routes.remove_judge(visitor, name)
    return RedirectResponse("/ui/judges", 303)


def _asked(form: dict[str, str]) -> NewJudge:
    given = {name: text for name in NewJudge.model_fields if (text := form.get(name, "").strip())}
    numbers = {name: int(text) for name in _LIMITS if (text := given.get(name, "")).isdecimal() and len(text) < 20}
    try:
        return NewJudge.model_validate(given | numbers)
    except ValidationError as error:
        raise Refusal("invalid_request", validation_message(error, NewJudge)) from None


async def _page(
    visitor: Visitor, request: Request, values: dict[str, str], error: ModelyardError | None = None
) -> Response:
    return render(request, "judges.html", judges=await judge_routes.list_judges(visitor), values=values, error=error)
