"""The HTTP API and the web pages, served beside the same connection to NATS that the workers have."""

import asyncio
import math
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import structlog
import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp

from modelyard import __version__
from modelyard.artifacts.evaluation_store import EvaluationStore
from modelyard.broker.buckets.hub_tokens import TokenCipher
from modelyard.broker.projection.database import Projection
from modelyard.broker.rpc.datasets import BUNDLED_SUBJECT
from modelyard.errors import OperatorError
from modelyard.inference.models import open_models
from modelyard.settings.home import Home
from modelyard.workers.service import Service
from modelyard_gateway.admin import metrics
from modelyard_gateway.admin import routes as admin_routes
from modelyard_gateway.aliases import routes as alias_routes
from modelyard_gateway.arena import routes as arena_routes
from modelyard_gateway.arena.pairing import Pairing
from modelyard_gateway.arena.rotation import Rotation
from modelyard_gateway.auth import routes as auth_routes
from modelyard_gateway.buckets import Buckets
from modelyard_gateway.chat import routes as chat_routes
from modelyard_gateway.chat.fallback import Fallback
from modelyard_gateway.comparison import routes as comparison_routes
from modelyard_gateway.context import Context
from modelyard_gateway.datasets import lookup as dataset_lookup
from modelyard_gateway.datasets import removal as dataset_removal
from modelyard_gateway.datasets import routes as dataset_routes
from modelyard_gateway.engines import routes as engine_routes
from modelyard_gateway.evaluations import pair_routes
from modelyard_gateway.evaluations import routes as evaluation_routes
from modelyard_gateway.fidelity import routes as fidelity_routes
from modelyard_gateway.http import errors
from modelyard_gateway.http.chat_slots import ChatSlots
from modelyard_gateway.http.rate_limit import RateLimiter
from modelyard_gateway.http.request_metrics import timed
from modelyard_gateway.judges import routes as judge_routes
from modelyard_gateway.lifecycle import routes as lifecycle_routes
from modelyard_gateway.preview import routes as preview_routes
from modelyard_gateway.records import routes as record_routes
from modelyard_gateway.submissions import routes as submission_routes
from modelyard_gateway.submissions.hub_tokens import encrypt_stored_tokens
from modelyard_gateway.web import site

# Routes are tried in order, so chats come first.
_API = (
    chat_routes,
    arena_routes,
    submission_routes,
    preview_routes,
    comparison_routes,
    lifecycle_routes,
    record_routes,
    engine_routes,
    alias_routes,
    dataset_routes,
    judge_routes,
    evaluation_routes,
    pair_routes,
    fidelity_routes,
    auth_routes,
    admin_routes,
)
_FIGURES_INTERVAL = 5
_FALLBACK_INTERVAL = 5
_ENCRYPTION_INTERVAL = 30
_DATASET_SWEEP_INTERVAL = 300
_DESCRIPTION = (
    "Each operation's `x-roles` are the roles of the keys that may use it. docs/reference/api.md has the limits."
)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The service handles them."""
        yield


def build_app(context: Context) -> FastAPI:
    # The interactive pages would load scripts from a CDN.
    app = FastAPI(
        title="Modelyard",
        version=__version__,
        description=_DESCRIPTION,
        separate_input_output_schemas=False,
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,
        redoc_url=None,
    )
    app.state.context = context
    errors.install(app, site.error_page)
    for routes in _API:
        app.include_router(routes.router, responses=errors.RESPONSES)
    site.install(app)
    return app


async def setup(service: Service) -> None:
    broker, settings = service.broker, service.settings
    key = settings.admin_key.get_secret_value() if settings.admin_key else Home(settings.home).admin_key()
    projection = Projection(broker.js, settings.home / "projections" / "gateway.sqlite")
    store = service.open_store(write=False)
    models = await open_models(broker, store, await service.open_http(), settings)
    service.cleanups.callback(models.close)
    buckets, rate_limiter = Buckets(service), await RateLimiter.open(broker.client)
    cipher, chats = TokenCipher(settings.token_key), ChatSlots(settings.max_chats)
    context = Context(
        settings,
        broker,
        buckets,
        projection,
        models,
        rate_limiter,
        key,
        cipher,
        chats,
        service.health,
        EvaluationStore(store),
    )
    api = build_app(context)
    api.state.pairing = Pairing(buckets.ratings, projection, models.routing)
    api.state.rotation = Rotation(api.state.pairing, buckets.last_use, models)
    service.every(settings.rating_interval, api.state.rotation.advance, when_ready=False)
    app: ASGIApp = api
    if settings.health_port:
        app = timed(app)
        service.every(_FIGURES_INTERVAL, partial(metrics.refresh, context), when_ready=False)
    fallback = Fallback(context)
    service.every(_FALLBACK_INTERVAL, fallback.refresh_routes, when_ready=False)
    service.every(_FALLBACK_INTERVAL, fallback.load_tokenizers)
    service.every(1, models.balancer.abandon_lost_replicas, when_ready=False)
    service.every(1, models.waking.write_uses, when_ready=False)
    service.every(_ENCRYPTION_INTERVAL, partial(encrypt_stored_tokens, context), when_ready=False)
    service.every(_DATASET_SWEEP_INTERVAL, partial(dataset_removal.sweep, context))
    await broker.client.subscribe(BUNDLED_SUBJECT, queue="gateway", cb=partial(dataset_lookup.answer_bundled, context))
    if not settings.token_key:
        structlog.get_logger().warning("MODELYARD_TOKEN_KEY is not set, so Hub tokens are stored without encryption")

    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        message = f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}."
        raise OperatorError("port_in_use", message, "Choose another MODELYARD_PORT.") from error
    # Inherited by each connection. Without it a response in two writes waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        lifespan="off",
        access_log=False,
        timeout_graceful_shutdown=math.ceil(
            max(settings.drain_timeout, settings.chat_timeout + settings.reward_timeout)
        ),
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))

    async def stop() -> None:
        server.should_exit = True
        await serving

    service.cleanups.push_async_callback(stop)
