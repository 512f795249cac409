"""`/healthz`, `/readyz` and `/metrics` of any service, from before its first connection until its jobs have drained."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from nats.aio.client import Client
from prometheus_client import generate_latest

from modelyard.domain.problem import Problem
from modelyard.errors import ModelyardError, OperatorError
from modelyard.settings import Settings
from modelyard.system.metrics import READY
from modelyard.workers.health import Health

_STOPPING = OperatorError("stopping", "The service is stopping, and finishes or hands back its jobs.")


class Readiness:
    """Why the process takes no work, if it does not."""

    def __init__(self) -> None:
        self.is_stopping = False
        self._fault = OperatorError("broker_unavailable", "NATS has not answered yet.")
        self._client: Client | None = None
        self._health = Health()

    def note_fault(self, fault: OperatorError) -> None:
        self._fault = fault

    def follow(self, client: Client, health: Health) -> None:
        self._client, self._health = client, health

    @property
    def problem(self) -> ModelyardError | None:
        if self.is_stopping:
            return _STOPPING
        return self._health.problem if self._client and self._client.is_connected else self._fault


@asynccontextmanager
async def health_port(service: str, settings: Settings) -> AsyncIterator[Readiness]:
    readiness = Readiness()
    if settings.health_port is None:
        yield readiness
        return

    async def alive(_: web.Request) -> web.Response:
        """Only the event loop is in question: a restart brings back neither NATS nor the store."""
        return web.json_response({"status": "ok"})

    async def ready(request: web.Request) -> web.Response:
        if problem := readiness.problem:
            return web.json_response({"error": Problem.of(problem).model_dump()}, status=503)
        return await alive(request)

    async def figures(_: web.Request) -> web.Response:
        READY.labels(service).set(readiness.problem is None)
        return web.Response(body=generate_latest(), headers={"Content-Type": "text/plain; version=0.0.4"})

    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", figures)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, settings.host, settings.health_port).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            message = f"Cannot listen on {settings.host}:{settings.health_port}: {cause}."
            raise OperatorError("port_in_use", message, "Give each process its own MODELYARD_HEALTH_PORT.") from error
        yield readiness
    finally:
        await runner.cleanup()
