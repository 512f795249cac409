"""Signing in with a key or a link, and out."""

import re
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from modelyard.broker.buckets.rows import SESSION_TIME
from modelyard.domain.keys import Key
from modelyard_gateway.auth import roles, sessions
from modelyard_gateway.context import Context
from modelyard_gateway.http.bodies import Route
from modelyard_gateway.http.errors import Refusal
from modelyard_gateway.web.auth import AnyoneUnlimited, cookie_name, is_from_elsewhere, read_form, signed_in_key
from modelyard_gateway.web.rendering import HEADERS, render

router = APIRouter(prefix="/ui", route_class=Route)
_OWN_PAGE = re.compile(r"/(ui/[!-~]*)?")


@router.get("/sign-in")
async def show_form(request: Request, link: str = "", back: Annotated[str, Query(alias="next")] = "/") -> Response:
    # Another site's link could sign someone in as its author, so that takes a click.
    if link and not is_from_elsewhere(request):
        return await _by_link(request, link)
    return render(request, "sign_in.html", link=link, back=back, problem=None)


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    form = await read_form(request)
    if form.get("link"):
        return await _by_link(request, form["link"])
    back = form.get("next", "/")
    try:
        key = await roles.key_of(request.app.state.context, form.get("key", "").strip())
    except Refusal as refusal:
        return render(request, "sign_in.html", link="", back=back, problem=refusal.message)
    return await _let_in(request, key, back if _OWN_PAGE.fullmatch(back) else "/")


@router.get("/session")
async def show_session(visitor: AnyoneUnlimited, request: Request) -> Response:
    """An open page asks for this to learn whether it is still signed in, and with which CSRF token."""
    return render(request, "session.html")


@router.post("/sign-out")
async def sign_out(visitor: AnyoneUnlimited, request: Request) -> Response:
    name, response = cookie_name(visitor.context), RedirectResponse("/ui/sign-in", 303)
    await sessions.end(visitor.context, request.cookies[name])
    response.delete_cookie(name)
    return response


async def _by_link(request: Request, link: str) -> Response:
    context: Context = request.app.state.context
    if key := await sessions.redeem(context, link):
        return await _let_in(request, key, "/")
    if await signed_in_key(request):
        return RedirectResponse("/", 303)
    problem = "That link has been used, or is over a day old. `modelyard link` prints another."
    return render(request, "sign_in.html", link="", back="/", problem=problem)


async def _let_in(request: Request, key: Key, back: str) -> Response:
    context: Context = request.app.state.context
    response = RedirectResponse(back, 303, HEADERS)
    is_secure = "https" in (request.url.scheme, request.headers.get("X-Forwarded-Proto"))
    token = await sessions.start(context, key)
    response.set_cookie(cookie_name(context), token, SESSION_TIME, secure=is_secure, httponly=True, samesite="lax")
    return response
