"""The OpenAPI document. Routes read their own bodies and keys, within limits, so FastAPI has to be told of those."""

from functools import cache
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic.json_schema import models_json_schema

from modelyard.domain.problem import Problem
from modelyard_gateway.auth.roles import RequireRole

Json = dict[str, Any]
_REFERENCE = "#/components/schemas/{model}"
_BODIES: list[type[BaseModel]] = []


class ErrorBody(BaseModel):
    error: Problem


ERRORS: dict[int | str, Json] = {
    "4XX": {"model": ErrorBody, "description": "The request is refused; docs/reference/errors.md lists the codes."},
    "5XX": {"model": ErrorBody, "description": "An engine, a service or NATS did not answer."},
}


def takes(model: type[BaseModel], *text_types: str) -> Json:
    """A route's `openapi_extra`, for a body of this model as JSON, or of text."""
    _BODIES.append(model)
    content = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}
    content |= {text_type: {"schema": {"type": "string"}} for text_type in text_types}
    try:
        model.model_validate({})
    except ValidationError:
        return {"requestBody": {"required": True, "content": content}}
    return {"requestBody": {"content": content}}


def install(app: FastAPI, routers: list[APIRouter]) -> None:
    @cache
    def document() -> Json:
        found = get_openapi(
            title=app.title,
            version=app.version,
            description=app.description,
            routes=app.routes,
            separate_input_output_schemas=False,
        )
        _, bodies = models_json_schema([(model, "validation") for model in _BODIES], ref_template=_REFERENCE)
        found["components"]["schemas"] = dict(sorted((bodies["$defs"] | found["components"]["schemas"]).items()))
        found["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for route in (route for router in routers for route in router.routes if isinstance(route, APIRoute)):
            for method in route.methods or ():
                operation = found["paths"][route.path_format][method.lower()]
                operation |= {"operationId": route.name, "security": []}
                for admission in (
                    one.call for one in route.dependant.dependencies if isinstance(one.call, RequireRole)
                ):
                    operation |= _admitting(admission, found["components"]["securitySchemes"])
        return found

    app.openapi = document  # type: ignore[method-assign]


def _admitting(admission: RequireRole, schemes: Json) -> Json:
    security: list[Json] = [{"key": []}]
    if admission.header:
        schemes[admission.header] = {"type": "apiKey", "in": "header", "name": admission.header}
        security.append({admission.header: []})
    return {"security": security, "x-roles": list(admission.roles)}
