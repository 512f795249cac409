"""Two submissions side by side, and their replies to one message."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from modelyard.broker.projection.filters import SubmissionFilter
from modelyard.domain.chat.messages import Chat, Message
from modelyard_gateway.comparison.routes import MAX_NAME, NewComparison, compare
from modelyard_gateway.http.bodies import Route
from modelyard_gateway.http.errors import Refusal
from modelyard_gateway.web.auth import AdminOrDeveloper, Visitor
from modelyard_gateway.web.labels import caption_of
from modelyard_gateway.web.rendering import render

router = APIRouter(prefix="/ui/compare", route_class=Route)
_OFFERED = 200
Name = Annotated[str, Query(max_length=MAX_NAME)]


@router.get("")
async def show(visitor: AdminOrDeveloper, request: Request, left: Name = "", right: Name = "") -> Response:
    return await _page(visitor, request, left.strip(), right.strip(), "")


@router.post("")
async def ask_both(visitor: AdminOrDeveloper, request: Request, left: Name = "", right: Name = "") -> Response:
    # A browser sends each line break of a form as two characters.
    return await _page(
        visitor, request, left.strip(), right.strip(), visitor.form.get("message", "").replace("\r\n", "\n")
    )


async def _page(visitor: Visitor, request: Request, left: str, right: str, message: str) -> Response:
    chat = Chat(chat_history=[Message(sender="user", message=message)]) if message.strip() else None
    comparison = error = None
    if left and right:
        try:
            comparison = await compare(visitor, request, NewComparison(left=left, right=right, chat=chat))
        except Refusal as refusal:
            error = refusal
    return render(
        request,
        "compare.html",
        404 if error else 200,
        names={"left": left, "right": right},
        comparison=comparison,
        error=error,
        message=message,
        choices=await _choices(visitor, request),
    )


async def _choices(visitor: Visitor, request: Request) -> dict[str, str]:
    # An open page asks again every few seconds, and keeps the choices that it has.
    if "X-Page-Update" in request.headers:
        return {}
    projection = visitor.context.projection
    await projection.catch_up()
    offered = projection.select(SubmissionFilter(viewer=visitor.viewer, twins=False), _OFFERED)
    return {state.submission_id: caption_of(state) for state in offered}
