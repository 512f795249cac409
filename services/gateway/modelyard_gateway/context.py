"""The settings, connections and caches that the routes use."""

import asyncio
from dataclasses import dataclass, field

import nats.errors
from nats.aio.msg import Msg
from pydantic import BaseModel

from modelyard.artifacts.evaluation_store import EvaluationStore
from modelyard.broker.buckets.hub_tokens import TokenCipher
from modelyard.broker.buckets.rows import older_services
from modelyard.broker.connection import Broker
from modelyard.broker.projection.database import Projection
from modelyard.errors import ModelyardError
from modelyard.inference.models import ServedModels
from modelyard.settings import Settings
from modelyard.workers.health import Health
from modelyard_gateway.buckets import Buckets
from modelyard_gateway.http.chat_slots import ChatSlots
from modelyard_gateway.http.rate_limit import RateLimiter


@dataclass
class Context:
    settings: Settings
    broker: Broker
    buckets: Buckets
    projection: Projection
    models: ServedModels
    rate_limiter: RateLimiter
    admin_key: str
    cipher: TokenCipher
    chats: ChatSlots
    health: Health
    evaluation_store: EvaluationStore
    dataset_reader: asyncio.Lock = field(default_factory=asyncio.Lock)
    """One large file is parsed at a time, since that takes several times its size in memory."""
    knows_routes: bool = False
    """It has read all that chats need, and so could go on without NATS."""

    async def older_services(self, schema_version: int) -> list[str]:
        return older_services((await self.buckets.workers.items()).values(), schema_version)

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
