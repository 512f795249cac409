"""Request bodies as FastAPI parameters.

FastAPI parses a body before it runs a route's dependencies, and only if the Content-Type is JSON. We hand it the bytes
instead and parse them as the parameter is validated. So a wrong key is reported first, and `curl -d` works.
"""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Body, HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, GetPydanticSchema, PlainValidator, ValidationError
from pydantic_core import core_schema

from modelyard.domain.validation_messages import validation_message
from modelyard_gateway.http.errors import Refusal

Model = TypeVar("Model", bound=BaseModel)
MAX_BODY = 2**20
# For each MiB of the route's limit.
_READ_TIMEOUT = 30


class _Bytes(bytes):
    def __bool__(self) -> bool:
        """FastAPI would call an empty body a missing parameter. Our errors name the missing field."""
        return True


class _LimitedRequest(Request):
    limit = MAX_BODY

    async def body(self) -> bytes:
        """Stops reading once it is over the limit, whatever length the request declares."""
        if not hasattr(self, "_body"):
            body = bytearray()
            try:
                async with asyncio.timeout(_READ_TIMEOUT * self.limit / MAX_BODY):
                    async for chunk in self.stream():
                        body += chunk
                        if len(body) > self.limit:
                            break
            except TimeoutError:
                # FastAPI would turn any other exception into a 400.
                raise HTTPException(408, headers={"Connection": "close"}) from None
            self._body = _Bytes(body)
        return self._body

    json = body


class Route(APIRoute):
    """Every router uses this class. It limits the body, and lists the route's roles in the OpenAPI document."""

    limit = MAX_BODY

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        super().__init__(path, endpoint, **options)
        for dependency in self.dependant.dependencies:
            if roles := getattr(dependency.call, "roles", None):
                self.openapi_extra = (self.openapi_extra or {}) | {"x-roles": list(roles)}

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_limited(request: Request) -> Response:
            limited = _LimitedRequest(request.scope, request.receive)
            limited.limit = self.limit
            return await handle(limited)

        return handle_limited


def within_limit(body: bytes, limit: int = MAX_BODY) -> bytes:
    if len(body) > limit:
        raise Refusal("too_large", f"The body is larger than the limit of {limit // 1024} KiB.", "Send less.")
    return bytes(body)


def _parse(model: type[Model], body: bytes, _: object) -> Model:
    try:
        return model.model_validate_json(within_limit(body).removeprefix(b"\xef\xbb\xbf") or b"{}")
    except ValidationError as error:
        hint = "docs/reference/api.md describes the body."
        raise Refusal("invalid_request", validation_message(error, model), hint) from None


JsonBody = Annotated[
    Model,
    GetPydanticSchema(lambda model, of: core_schema.no_info_wrap_validator_function(partial(_parse, model), of(model))),
    Body(),
]


def raw_body(documented_as: type[BaseModel], limit: int) -> PlainValidator:
    """For a route that parses the bytes itself, because it also takes formats other than JSON."""
    return PlainValidator(lambda body: within_limit(body, limit), json_schema_input_type=documented_as)


def also_takes(*media_types: str) -> dict[str, Any]:
    """The `openapi_extra` that lists those formats."""
    return {"requestBody": {"content": {media_type: {"schema": {"type": "string"}} for media_type in media_types}}}
