"""Every error leaves as `{error: {code, message, hint}}`, with two more fields under /v1, or as a page."""

import sqlite3
from collections.abc import Callable
from typing import Any

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from modelyard.broker.connection import BrokerError
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.state import State
from modelyard.errors import ModelyardError, SubmissionError
from modelyard.inference.engine_client import EngineError
from modelyard.system.disk import lack_of_space


class Refusal(ModelyardError):
    """An error in the request itself."""

    retry_after = 1
    param: str | None = None
    """The field at fault, for OpenAI's clients."""


_STATUS = {
    "context_length_exceeded": 400,
    "not_supported": 400,
    "option_refused": 400,
    "template_failed": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "quota_exceeded": 403,
    "judge_cap_reached": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "no_previous_holder": 409,
    "not_serving": 409,
    "not_a_chat_model": 409,
    "not_replayable": 409,
    "scorer_in_use": 409,
    "alias_taken": 409,
    "id_taken": 409,
    "ambiguous_judge": 409,
    "judge_gone": 409,
    "already_voted": 409,
    "too_few_models": 409,
    "dataset_missing": 409,
    "evaluation_unfinished": 409,
    "no_verdict": 409,
    "fidelity_unfinished": 409,
    "only_a_twin": 409,
    "only_a_selftest": 409,
    "engine_in_use": 409,
    "too_large": 413,
    "too_many_chats": 429,
    "rate_limited": 429,
    "internal_error": 500,
    "battle_failed": 502,
    "engine_failed": 502,
    "engine_refused": 502,
    "judge_refused": 502,
    "engine_timeout": 504,
}


PARAMETERS_HINT = "docs/reference/api.md lists the parameters."
ErrorPage = Callable[[Request, ModelyardError, int], Response | None]


def _status_of(error: ModelyardError) -> int:
    return _STATUS.get(error.code, 422 if isinstance(error, Refusal | SubmissionError) else 503)


def _as_openai_error(error: ModelyardError) -> dict[str, str | None]:
    """Our fields, and the two more that OpenAI's errors have."""
    status = _status_of(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return Problem.of(error).model_dump() | {"type": kind, "param": error.param if isinstance(error, Refusal) else None}


def _response(request: Request, error: ModelyardError) -> JSONResponse:
    status = _status_of(error)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    body = _as_openai_error(error) if request.url.path.startswith("/v1/") else Problem.of(error).model_dump()
    return JSONResponse({"error": body}, status, headers)


def require_no_twin(state: State) -> None:
    if state.is_twin:
        message = f"{state.submission_id} is a twin, which exists only while a model's fidelity is measured."
        raise Refusal("only_a_twin", message, "To serve the same weights, submit them with quantization_mode: none.")


def no_alias_for_a_selftest() -> Refusal:
    message = "A model of the selftest is torn down soon, so it cannot have an alias."
    return Refusal("only_a_selftest", message, "Submit the model yourself.")


def not_supported(what: str, hint: str = "Leave it out.", *, by: str = "", param: str | None = None) -> Refusal:
    refusal = Refusal("not_supported", f"{what[:100]} is not supported{by and f' by {by}'}.", hint)
    refusal.param = param or what[:100]
    return refusal


def no_such_submission(name: str) -> Refusal:
    hint = "Look for it on the Submissions page, or with `modelyard list`."
    return Refusal("not_found", f"There is no submission {name[:80]!r}.", hint)


def broker_unavailable() -> ModelyardError:
    return ModelyardError("broker_unavailable", "NATS is not answering.", "Try again shortly.")


def _parameter_problems(error: RequestValidationError) -> str:
    """One for each parameter. After its name, pydantic's location has the types that were tried, such as a literal."""
    problems: dict[str, str] = {}
    for details in error.errors():
        name = str(details["loc"][:2][-1])
        problems.setdefault(name, f"{name}: {details['msg']}.")
    return " ".join(problems.values())


def _explained(request: Request, error: Exception) -> ModelyardError:
    if isinstance(error, ModelyardError):
        return error
    # On one machine NATS and the projection are on the home's disk, and their own errors do not say that it is full.
    is_write_error = isinstance(error, BrokerError | sqlite3.Error | OSError)
    if is_write_error and (full := lack_of_space(request.app.state.context.settings.home)):
        return full
    if isinstance(error, BrokerError):
        return broker_unavailable()
    if isinstance(error, RequestValidationError):
        return Refusal("invalid_request", _parameter_problems(error), PARAMETERS_HINT)
    if isinstance(error, HTTPException):
        if error.status_code == 400:
            return Refusal("invalid_request", "The client hung up before the end of the body.")
        if error.status_code == 408:
            return Refusal("request_timeout", "The body did not arrive in time.", "Send the request again.")
        message = f"There is no route {request.method} {request.url.path[:200]}."
        if error.status_code == 405:
            return Refusal("method_not_allowed", message, "See docs/reference/api.md.")
        return Refusal("not_found", message, "See docs/reference/api.md.")
    structlog.get_logger().error(
        "Unexpected error", path=request.url.path, exc_info=isinstance(error, sqlite3.Error) and error
    )
    return ModelyardError("internal_error", "Unexpected error.", "The gateway's log has the traceback.")


def install(app: FastAPI, as_page: ErrorPage) -> None:
    async def handle(request: Request, failure: Exception) -> Response:
        error = _explained(request, failure)
        response = as_page(request, error, _status_of(error)) or _response(request, error)
        if response.status_code == 429 or error.code == "engine_waking":
            response.headers["Retry-After"] = str(error.retry_after if isinstance(error, Refusal | EngineError) else 1)
        if isinstance(failure, HTTPException):
            response.headers.update(failure.headers or {})
        return response

    for kind in (ModelyardError, BrokerError, sqlite3.Error, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)


class ErrorBody(BaseModel):
    error: Problem


RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request is refused; docs/reference/errors.md lists the codes."},
    "5XX": {"model": ErrorBody, "description": "An engine, a service or NATS did not answer."},
}
