"""Authentication by session cookie. It opens only the pages, never the API, and a POST also needs a CSRF token."""

import hmac
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends, Request

from modelyard.broker.buckets.keys import digest_of
from modelyard.domain.keys import Role
from modelyard_gateway.auth import sessions
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.context import Context
from modelyard_gateway.http.bodies import within_limit
from modelyard_gateway.http.errors import Refusal, broker_unavailable

_MAX_FIELDS = 100


@dataclass(frozen=True)
class Visitor(Caller):
    csrf: str
    form: dict[str, str]


def cookie_name(context: Context) -> str:
    """Browsers share cookies between the ports of one host, and so between stacks."""
    return f"modelyard_{context.broker.installation}"


def is_from_elsewhere(request: Request) -> bool:
    """As the browser says. Over plain HTTP beyond loopback it sends only the origin, and that only with a POST."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("Host")


async def read_form(request: Request) -> dict[str, str]:
    if is_from_elsewhere(request):
        raise Refusal("forbidden", "This was sent from another site.", "Use Modelyard's own page.")
    if not request.headers.get("Content-Type", "").startswith("application/x-www-form-urlencoded"):
        return {}
    text = within_limit(await request.body()).decode(errors="replace")
    try:
        return dict(parse_qsl(text, keep_blank_values=True, max_num_fields=_MAX_FIELDS))
    except ValueError:
        raise Refusal("too_large", f"A form may have {_MAX_FIELDS} fields.") from None


class RequireSession:
    def __init__(self, *roles: Role) -> None:
        self._roles = roles

    async def __call__(self, request: Request) -> Visitor:
        context: Context = request.app.state.context
        if not context.broker.client.is_connected:
            raise broker_unavailable()
        token = request.cookies.get(cookie_name(context), "")
        if (key := await sessions.key_of(context, token) if token else None) is None:
            raise Refusal(
                "unauthorized", "You are not signed in.", "Sign in. Use another tab, to keep what you have typed here."
            )
        form = await read_form(request) if request.method == "POST" else {}
        visitor = request.state.visitor = Visitor(context, key, digest_of(f"csrf {token}"), form)
        sent = request.headers.get("X-CSRF-Token") or form.get("csrf", "")
        if request.method == "POST" and not hmac.compare_digest(sent.encode(errors="replace"), visitor.csrf.encode()):
            raise Refusal("forbidden", "This page is from an earlier sign-in.", "Load it again.")
        await context.rate_limiter.spend(key)
        visitor.require(*self._roles, to="open this page")
        return visitor


Admin = Annotated[Visitor, Depends(RequireSession("admin"))]
AdminOrDeveloper = Annotated[Visitor, Depends(RequireSession("admin", "developer"))]
Anyone = Annotated[Visitor, Depends(RequireSession("admin", "developer", "app"))]
