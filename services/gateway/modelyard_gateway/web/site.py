"""Putting the pages, their files and their errors on the gateway."""

from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles

from modelyard.errors import ModelyardError
from modelyard_gateway.web.pages import (
    arena_page,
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
    for page in (*pages, evaluations_page, evaluation_page, datasets_page, judges_page, sign_in_page):
        app.include_router(page.router, include_in_schema=False)
    app.mount("/ui/static", StaticFiles(directory=STATIC))


def error_page(request: Request, error: ModelyardError, status: int) -> Response | None:
    """None for the API, and for the pages' script, which reads the API's errors."""
    path = request.url.path
    if not (path == "/" or path.startswith("/ui/")) or "X-CSRF-Token" in request.headers:
        return None
    if status == 401 and request.method == "GET":
        back = urlencode({"next": f"{path}?{request.url.query}".removesuffix("?")})
        return RedirectResponse("/ui/sign-in" if path == "/" else f"/ui/sign-in?{back}", 303)
    return render(request, "error.html", status, error=error)
