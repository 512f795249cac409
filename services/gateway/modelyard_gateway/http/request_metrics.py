"""How long the gateway takes to answer, by route and status, for Prometheus."""

import time

from prometheus_client import Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_REQUESTS = Histogram(
    "modelyard_request_seconds",
    "Time until the gateway began to answer.",
    ["route", "status"],
    buckets=(0.005, 0.02, 0.1, 0.5, 2.5, 10, 60),
)


def timed(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def note(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The route's pattern: a path would make a series for each id.
                route = getattr(scope.get("route"), "path", "other")
                _REQUESTS.labels(route, message["status"]).observe(time.perf_counter() - started)
            await send(message)

        await app(scope, receive, note)

    return serve
