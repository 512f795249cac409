"""Putting the pages, their files and their errors on the gateway."""

import re
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles

from modelyard.errors import ModelyardError
from modelyard_gateway.http.errors import PARAMETERS_HINT
from modelyard_gateway.web.pages import (
    arena_page,
    compare_page,
    cost_page,
    datasets_page,
    evaluation_page,
    evaluations_page,
    judges_page,
    leaderboard_page,
    list_page,
    sign_in_page,
    submission_page,
    submit_page,
    system_page,
)
from modelyard_gateway.web.rendering import STATIC, render


def install(app: FastAPI) -> None:
    pages = (list_page, submit_page, submission_page, leaderboard_page, arena_page, cost_page, system_page)
    for page in (*pages, compare_page, evaluations_page, evaluation_page, datasets_page, judges_page, sign_in_page):
        app.include_router(page.router, include_in_schema=False)
    for path in ("/ui", "/ui/"):
        app.add_route(path, lambda _: RedirectResponse("/", 303), include_in_schema=False)
    # A script's imports are relative, so only a folder in its address makes a browser drop them after an upgrade.
    for path in ("/ui/static/{edition}", "/ui/static"):
        app.mount(path, StaticFiles(directory=STATIC))


def error_page(request: Request, error: ModelyardError, status: int) -> Response | None:
    """None for the API, and for the pages' script, which reads the API's errors."""
    path = request.url.path
    is_unknown = status == 404 and "endpoint" not in request.scope
    is_mistyped = is_unknown and request.headers.get("Sec-Fetch-Dest") == "document"
    if not (path == "/" or path.startswith("/ui/") or is_mistyped) or "X-CSRF-Token" in request.headers:
        return None
    if status == 401 and path in ("/", "/ui/sign-out"):
        return RedirectResponse("/ui/sign-in", 303)
    if status == 401 and request.method == "GET":
        # Back to an export's page, because a download would leave the form for signing in on the screen.
        page = re.sub(r"^(/ui/leaderboard)\.csv$|^(/ui/evaluations/[^/]+)/export$", r"\1\2", path)
        back = urlencode({"next": f"{page}?{request.url.query}".removesuffix("?")})
        return RedirectResponse(f"/ui/sign-in?{back}", 303)
    if is_unknown or status == 405:
        error = ModelyardError(error.code, "There is no page at this address.", "Check the address.")
    elif error.hint == PARAMETERS_HINT:
        error = ModelyardError(error.code, error.message, "Check the address.")
    return render(request, "error.html", status, error=error)
