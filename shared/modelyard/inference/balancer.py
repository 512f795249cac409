"""Sends each request to one of a model's replicas, and to another if that one fails before it has given anything."""

import hashlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, suppress
from typing import TypeVar

import aiohttp

from modelyard.broker.buckets.rows import Endpoints
from modelyard.broker.connection import BrokerError
from modelyard.inference.engine_client import EngineClient, EngineError
from modelyard.inference.routing_cache import RoutingCache
from modelyard.inference.waking import Waking
from modelyard.system.cancellation import Interruptible

T = TypeVar("T")
# A request that crashes the engine must not be carried to every replica.
_MOST_DELIVERIES = 2
_LOST_AFTER = 3.0


def choose_replica(urls: Sequence[str], in_flight: Mapping[str, int], conversation: str) -> str:
    """The conversation's usual replica, which has its prefix cached, unless that is clearly busier than another."""
    least = min(in_flight.get(url, 0) for url in urls)
    light = [url for url in urls if in_flight.get(url, 0) <= least + max(1, least // 4)]
    # Rendezvous hashing: every gateway chooses alike, and a replica that leaves moves only its own conversations.
    return max(light, key=lambda url: hashlib.sha256(f"{url} {conversation}".encode(errors="replace")).digest())


class _Flight(Interruptible):
    def __init__(self, submission_id: str, url: str) -> None:
        super().__init__()
        self.submission_id = submission_id
        self.url = url
        self.heard_at = time.monotonic()


class Balancer:
    def __init__(self, routing: RoutingCache, waking: Waking, session: aiohttp.ClientSession) -> None:
        self._routing = routing
        self.waking = waking
        self.session = session
        self._flights: dict[str, set[_Flight]] = {}
        """By the replica's URL."""

    async def any_replica(self, submission_id: str) -> EngineClient:
        """For a caller that handles a failure itself. Successive calls spread over the replicas."""
        endpoints = await self._routing.endpoints(submission_id)
        url = self._choose(endpoints, str(time.monotonic()), [])
        return EngineClient(self.session, url, endpoints.served_name(submission_id))

    async def call(
        self, submission_id: str, conversation: str, timeout: float, ask: Callable[[EngineClient, float], Awaitable[T]]
    ) -> T:
        async def once(engine: EngineClient, seconds: float) -> AsyncGenerator[T]:
            yield await ask(engine, seconds)

        async with aclosing(self.stream(submission_id, conversation, timeout, once)) as answers:
            return await anext(answers)

    async def stream(
        self,
        submission_id: str,
        conversation: str,
        timeout: float,
        ask: Callable[[EngineClient, float], AsyncGenerator[T]],
    ) -> AsyncGenerator[T]:
        """`ask` gets a replica and the seconds that are left. Waking the model may take another `timeout`."""
        with self.waking.using(submission_id):
            endpoints = await self.waking.endpoints(submission_id, timeout)
        deadline, deliveries, tried = time.monotonic() + timeout, 0, list[str]()
        while True:
            url, name = self._choose(endpoints, conversation, tried), endpoints.served_name(submission_id)
            tried.append(url)
            with self._in_flight(submission_id, url) as flight, self.waking.using(submission_id):
                async with aclosing(ask(EngineClient(self.session, url, name), timeout)) as parts:
                    try:
                        part = await flight.run(anext(parts, None))
                    except EngineError as error:
                        deliveries += not isinstance(error.__cause__, aiohttp.ClientConnectorError)
                        # The replica may have been stopped because the model has just gone to sleep.
                        endpoints = await self.waking.endpoints(submission_id, deadline - time.monotonic())
                        has_another = not set(endpoints.urls).issubset(tried)
                        if not (has_another and deliveries < _MOST_DELIVERIES and _is_replicas_fault(error)):
                            raise
                        timeout = deadline - time.monotonic()
                        continue
                    while part is not None:
                        yield part
                        flight.heard_at = time.monotonic()
                        part = await flight.run(anext(parts, None))
                    return

    async def abandon_lost_replicas(self) -> None:
        """A replica whose node has gone closes no connection, so its requests would wait for their whole timeout."""
        silent_since = time.monotonic() - _LOST_AFTER
        for flight in [one for flights in self._flights.values() for one in flights if one.heard_at < silent_since]:
            with suppress(BrokerError):
                endpoints = await self._routing.endpoints(flight.submission_id)
                if endpoints.urls and flight.url not in (*endpoints.urls, *endpoints.draining):
                    message = f"The engine at {flight.url} stopped answering, and was taken out of service."
                    flight.interrupt(EngineError("engine_unreachable", message, "Try again."))

    def _choose(self, endpoints: Endpoints, conversation: str, tried: list[str]) -> str:
        urls = [url for url in endpoints.urls if url not in tried]
        if not urls:
            raise EngineError("engine_unreachable", "The model's engine is restarting.", "Try again shortly.")
        if len(urls) == 1:
            return urls[0]
        return choose_replica(urls, {url: len(self._flights.get(url, ())) for url in urls}, conversation)

    @contextmanager
    def _in_flight(self, submission_id: str, url: str) -> Iterator[_Flight]:
        flight = _Flight(submission_id, url)
        self._flights.setdefault(url, set()).add(flight)
        try:
            yield flight
        finally:
            self._flights[url].remove(flight)
            if not self._flights[url]:
                del self._flights[url]


def _is_replicas_fault(error: EngineError) -> bool:
    # A 404 comes from a replica that has lost the adapter, or from another engine that has been given its address.
    return error.code in ("engine_unreachable", "engine_failed") or error.status in (404, 429)
