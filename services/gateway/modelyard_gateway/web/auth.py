"""Authentication by session cookie. It opens only the pages, never the API, and a POST also needs a CSRF token."""

import hmac
from dataclasses import dataclass
from typing import Annotated, Literal
from urllib.parse import parse_qsl

from fastapi import Depends, Request

from modelyard.broker.buckets.keys import digest_of
from modelyard.domain.keys import Key, Role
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


async def signed_in_key(request: Request) -> Key | None:
    context: Context = request.app.state.context
    if not context.broker.client.is_connected:
        raise broker_unavailable()
    token = request.cookies.get(cookie_name(context))
    return await sessions.key_of(context, token) if token else None


class RequireSession:
    def __init__(self, *roles: Role, counts_as: Literal["request", "update"] | None = "request") -> None:
        self._roles = roles
        self._counts_as = counts_as
        """For the rate limit. An update is what a page asks for by itself."""

    async def __call__(self, request: Request) -> Visitor:
        context: Context = request.app.state.context
        if (key := await signed_in_key(request)) is None:
            raise Refusal(
                "unauthorized", "You are not signed in.", "Sign in. Use another tab, to keep what you have typed here."
            )
        token = request.cookies[cookie_name(context)]
        form = await read_form(request) if request.method == "POST" else {}
        visitor = request.state.visitor = Visitor(context, key, digest_of(f"csrf {token}"), form)
        sent = request.headers.get("X-CSRF-Token") or form.get("csrf", "")
        if request.method == "POST" and not hmac.compare_digest(sent.encode(errors="replace"), visitor.csrf.encode()):
            raise Refusal("forbidden", "This page is from an earlier sign-in.", "Go back, and load it again.")
        if self._counts_as:
            is_marked = request.method == "GET" and "X-Page-Update" in request.headers
            await context.rate_limiter.spend(key, is_update=is_marked or self._counts_as == "update")
        visitor.require(*self._roles, to="open this page")
        return visitor


Admin = Annotated[Visitor, Depends(RequireSession("admin"))]
AdminOrDeveloper = Annotated[Visitor, Depends(RequireSession("admin", "developer"))]
Anyone = Annotated[Visitor, Depends(RequireSession("admin", "developer", "app"))]
Previewer = Annotated[Visitor, Depends(RequireSession("admin", "developer", counts_as="update"))]
"""For a preview that follows the typing."""
AnyoneUnlimited = Annotated[Visitor, Depends(RequireSession("admin", "developer", "app", counts_as=None))]
"""For routes that do no more than the check of the session, which comes before any rate limit."""
