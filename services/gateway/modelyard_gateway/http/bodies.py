"""Reading a request's body within limits."""

from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from modelyard.domain.validation_messages import validation_message
from modelyard_gateway.http.errors import Refusal

Body = TypeVar("Body", bound=BaseModel)
MAX_BODY = 2**20
# A body can be read only once, and a page reads a form before its route does.
_READ = "modelyard.body"


async def read_bytes(request: Request, limit: int) -> bytes:
    """Stops reading at the limit, whatever length the request declares."""
    too_large = Refusal("too_large", f"The body may have {limit // 1024} KiB, and this is larger.", "Send less.")
    if int(request.headers.get("Content-Length", 0)) > limit:
        raise too_large
    if (read := request.scope.get(_READ)) is not None:
        return bytes(read)
    body = request.scope[_READ] = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise Refusal("invalid_request", "The client hung up.") from None
    return bytes(body)


async def read_json(request: Request, model: type[Body]) -> Body:
    body = await read_bytes(request, MAX_BODY)
    try:
        return model.model_validate_json(body.removeprefix(b"\xef\xbb\xbf") or b"{}")
    except ValidationError as error:
        raise Refusal(
            "invalid_request", validation_message(error, model), "docs/reference/api.md describes the body."
        ) from None
