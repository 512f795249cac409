"""What every route has at hand: the key check, the broker, and reading a body within limits."""

import hmac
from dataclasses import dataclass
from typing import Annotated, TypeVar

import nats.errors
from fastapi import Depends, Request
from nats.aio.msg import Msg
from pydantic import BaseModel, ValidationError

from modelyard.broker.connection import Broker
from modelyard.broker.projection import Projection
from modelyard.domain.complaints import complaint
from modelyard.domain.state import State
from modelyard.errors import ModelyardError
from modelyard.serving.models import ServedModels
from modelyard.settings import Settings
from modelyard_gateway.errors import Refusal, broker_away

Body = TypeVar("Body", bound=BaseModel)
MAX_BODY = 2**20


@dataclass
class Context:
    settings: Settings
    broker: Broker
    projection: Projection
    models: ServedModels
    admin_key: str
    chats: int = 0

    async def state(self, name: str) -> State:
        """By id or by alias."""
        return existing(await self.broker.aliases.state(name))

    async def ask(self, service: str, subject: str, request: BaseModel, timeout: float) -> Msg:
        try:
            return await self.broker.client.request(
                subject, request.model_dump_json(exclude_unset=True).encode(), timeout
            )
        except nats.errors.NoRespondersError:
            message = f"No {service} is running."
        except nats.errors.TimeoutError:
            message = f"No {service} answered within {timeout:.0f} s."
        raise ModelyardError("service_unavailable", message, f"Start one with `modelyard serve {service}`.")


def existing(state: State) -> State:
    if not state.exists:
        raise Refusal("not_found", f"There is no submission {state.submission_id[:80]!r}.", "See `modelyard list`.")
    return state


async def _admitted(request: Request) -> Context:
    context: Context = request.app.state.context
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), context.admin_key.encode()):
        hint = "Send `Authorization: Bearer KEY`; the CLI reads MODELYARD_API_KEY."
        raise Refusal("unauthorized", "The API key is missing or wrong.", hint)
    if not context.broker.client.is_connected:
        raise broker_away()
    return context


Admitted = Annotated[Context, Depends(_admitted)]


async def read_bytes(request: Request, limit: int) -> bytes:
    """Stops reading at the limit, whatever length the request declares."""
    too_large = Refusal("too_large", f"The body may have {limit // 1024} KiB, and this is larger.", "Send less.")
    if int(request.headers.get("Content-Length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def read_json(request: Request, model: type[Body]) -> Body:
    body = await read_bytes(request, MAX_BODY)
    try:
        return model.model_validate_json(body.removeprefix(b"\xef\xbb\xbf") or b"{}")
    except ValidationError as error:
        raise Refusal("invalid_request", complaint(error, model), "docs/api.md describes the body.") from None
