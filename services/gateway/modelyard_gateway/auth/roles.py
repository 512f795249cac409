"""Authentication by API key. Every route names the roles that it requires, with one of the types at the end."""

import asyncio
import hmac
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.openapi.models import HTTPBearer
from fastapi.security.base import SecurityBase

from modelyard.broker.buckets.keys import StoredKey
from modelyard.domain.keys import ROOT, Key, Role
from modelyard.domain.submissions.state import State
from modelyard_gateway.context import Context
from modelyard_gateway.http.errors import Refusal, broker_unavailable, no_such_submission


@dataclass(frozen=True)
class Caller:
    context: Context
    key: Key

    @property
    def viewer(self) -> str | None:
        """Whose private submissions its lists may have. None is everybody's, and an app owns none."""
        return {"admin": None, "developer": self.key.developer_uid, "app": ""}[self.key.role]

    async def readable(self, name: str) -> State:
        """By id or by alias. Another's private submission looks like one that does not exist."""
        state = await self.context.buckets.aliases.state(name)
        if not (state.exists and self.key.sees(state)):
            raise no_such_submission(name)
        return state

    async def own(self, name: str) -> State:
        state = await self.readable(name)
        if not self.key.owns(state):
            raise Refusal("forbidden", f"{state.submission_id} is another developer's.", "Ask its owner or an admin.")
        return state

    def require(self, *roles: Role, to: str = "do this") -> None:
        if self.key.role not in roles:
            message = f"A key with the role {self.key.role} may not {to}; that needs the role {' or '.join(roles)}."
            raise Refusal("forbidden", message, "Ask an admin.")


async def key_of(context: Context, secret: str, *, outlasts_nats: bool = False) -> Key:
    def last_known(key_id: str) -> Awaitable[StoredKey | None]:
        routing, keys = context.models.routing, context.buckets.keys
        return routing.last_known.read(("key", key_id), lambda: asyncio.ensure_future(keys.row(key_id)))

    if hmac.compare_digest(secret.encode(errors="replace"), context.admin_key.encode()):
        return ROOT
    if secret.startswith("my_") and not (outlasts_nats or context.broker.client.is_connected):
        raise broker_unavailable()
    return require_valid(await context.buckets.keys.of_secret(secret, last_known if outlasts_nats else None))


def require_valid(key: Key | None) -> Key:
    if key is None:
        hint = "Send `Authorization: Bearer KEY`; the CLI reads MODELYARD_API_KEY."
        raise Refusal("unauthorized", "The API key is missing or wrong.", hint)
    if key.revoked:
        raise Refusal("unauthorized", "The API key has been revoked.", "Ask an admin for another.")
    return key


class RequireRole(SecurityBase):
    model = HTTPBearer()
    scheme_name = "key"

    def __init__(self, *roles: Role, header: str | None = None, outlasts_nats: bool = False) -> None:
        self.roles = roles
        self.header = header
        """Where the key may be instead."""
        self._outlasts_nats = outlasts_nats

    async def __call__(self, request: Request) -> Caller:
        context: Context = request.app.state.context
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            secret = request.headers.get(self.header, "") if self.header else ""
        caller = Caller(context, await key_of(context, secret.strip(), outlasts_nats=self._outlasts_nats))
        if not (self._outlasts_nats or context.broker.client.is_connected):
            raise broker_unavailable()
        await context.rate_limiter.spend(caller.key)
        caller.require(*self.roles)
        return caller


Admin = Annotated[Caller, Depends(RequireRole("admin"))]
AdminOrDeveloper = Annotated[Caller, Depends(RequireRole("admin", "developer"))]
AdminOrApp = Annotated[Caller, Depends(RequireRole("admin", "app"))]
Anyone = Annotated[Caller, Depends(RequireRole("admin", "developer", "app"))]
Chatter = Annotated[Caller, Depends(RequireRole("admin", "developer", "app", outlasts_nats=True))]
"""While NATS is unavailable, the key is checked against its last known row."""
