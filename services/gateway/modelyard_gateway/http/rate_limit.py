"""Each key's rate limit. Gateways tell each other which requests they accept, but no request waits for that."""

import math
import time
import uuid

from nats.aio.client import Client
from nats.aio.msg import Msg

from modelyard.domain.keys import Key
from modelyard_gateway.http.errors import Refusal

_SUBJECT = "modelyard_admitted"
_MINUTE = 60


class RateLimiter:
    """A bucket for each key, which holds a minute's requests and fills evenly."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._name = uuid.uuid4().hex
        self._full_at: dict[str, float] = {}

    @classmethod
    async def open(cls, client: Client) -> "RateLimiter":
        rate_limiter = cls(client)
        await client.subscribe(_SUBJECT, cb=rate_limiter._hear)
        return rate_limiter

    async def spend(self, key: Key, *, is_update: bool = False) -> None:
        """The pages' automatic updates have a second bucket, so that they never use up the person's or a program's."""
        if (limit := key.quota.requests_per_minute) is None:
            return
        bucket, cost = f"{key.key_id}/updates" if is_update else key.key_id, _MINUTE / limit
        wait = self._full_at.get(bucket, -math.inf) + cost - _MINUTE - time.monotonic()
        if wait > 0:
            message = f"This key may make {limit:,} requests a minute."
            refusal = Refusal("rate_limited", message, f"Try again in {math.ceil(wait)} s, or ask an admin for more.")
            refusal.retry_after = math.ceil(wait)
            raise refusal
        self._take(bucket, cost)
        if self._client.is_connected:
            await self._client.publish(_SUBJECT, f"{self._name} {bucket} {cost}".encode())

    async def _hear(self, message: Msg) -> None:
        gateway, bucket, cost = message.data.decode().split()
        if gateway != self._name:
            self._take(bucket, float(cost))

    def _take(self, bucket: str, cost: float) -> None:
        self._full_at[bucket] = max(self._full_at.get(bucket, -math.inf), time.monotonic()) + cost
