"""One connection to NATS, with the streams. Each service opens the buckets that it uses."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import nats.errors
import structlog
from faststream.nats import NatsBroker
from nats.aio.client import Client

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.bucket import SINGLE_ROW, Bucket, BucketSpec, Row
from modelyard.broker.buckets.rows import Installation
from modelyard.broker.connection_options import ConnectionOptions, connection_error
from modelyard.broker.streams import topology
from modelyard.broker.streams.battle_log import BattleLog
from modelyard.broker.streams.event_log import EventLog
from modelyard.broker.streams.journal import Journal
from modelyard.errors import OperatorError
from modelyard.settings import Settings

BrokerError = nats.errors.Error
"""What any call raises while NATS is unavailable."""


# nats-py writes what is pending to a connection that is lost; asyncio's TLS answers that with an AttributeError.
_WHILE_CLOSING = (BrokerError, OSError, AttributeError)


class Broker:
    def __init__(self, faststream: NatsBroker, client: Client, replicas: int, service: str | None) -> None:
        self.faststream = faststream
        self.client = client
        self.js = client.jetstream()
        self._replicas = replicas
        self._service = service
        self.installation = ""
        self.events = EventLog(self.js)
        self.journal = Journal(self.js)
        self.battles = BattleLog(self.js)

    def bucket(self, spec: BucketSpec[Row]) -> Bucket[Row]:
        """It refuses to be written unless the catalog names this process's service as a writer."""
        return Bucket(self.client, self.js, spec, self._replicas, self._service)

    async def declare(self) -> None:
        await topology.declare_streams(self.js, self._replicas)
        fresh = Installation(id=uuid.uuid4().hex[:12])
        found = await self.bucket(catalog.INSTALLATION).change(SINGLE_ROW, lambda old: old or fresh)
        self.installation = (found or fresh).id


@asynccontextmanager
async def connect(
    settings: Settings, on_fault: Callable[[OperatorError], None] = lambda _: None, service: str | None = None
) -> AsyncIterator[Broker]:
    """Retries for as long as NATS is unavailable or refuses us. `on_fault` is called after each failed attempt."""
    access = ConnectionOptions(settings)
    log = structlog.get_logger()
    reported: set[str] = set()

    async def report(error: Exception) -> None:
        fault = error if isinstance(error, OperatorError) else connection_error(error)
        on_fault(fault)
        if fault.message not in reported:
            reported.add(fault.message)
            log.warning(f"{fault.message}; trying again", code=fault.code, hint=fault.hint)
        with suppress(OperatorError):
            access.read_certificates()

    async def on_client_error(error: Exception) -> None:
        await report(error)
        # After this callback FastStream raises the errors whose text it knows, such as refused credentials, and that
        # ends the client's reconnecting for good. A certificate or a user can be fixed, so we change the text.
        if isinstance(error, BrokerError):
            error.args = (f"{error} (will retry)",)

    async def reconnected() -> None:
        reported.clear()
        log.info("NATS is back")

    faststream = NatsBroker(
        access.servers,
        security=access.security,
        # A client whose reconnects have run out stays alive, spins and ignores SIGTERM.
        max_reconnect_attempts=-1,
        reconnect_time_wait=1,
        # A server whose node has gone closes nothing, and by default would be missed only after six minutes.
        ping_interval=5,
        max_outstanding_pings=3,
        error_cb=on_client_error,
        reconnected_cb=reconnected,
        # The worker loop has finished or handed back its jobs before the broker is stopped.
        graceful_timeout=1,
        logger=None,
        # No handler takes a typed body, and building a pydantic model for each subscriber slows a service's start.
        serializer=None,
    )
    broker = Broker(faststream, await faststream.connect(), settings.nats_replicas, service)
    try:
        while not broker.installation:
            try:
                await broker.declare()
            except BrokerError as error:
                if broker.client.is_closed:
                    raise connection_error(broker.client.last_error or error) from error
                # While the client reconnects, its own errors say more.
                if broker.client.is_connected:
                    await report(topology.jetstream_error(error))
                await asyncio.sleep(1)
        yield broker
    finally:
        try:
            await asyncio.wait_for(faststream.stop(), 3)
        except _WHILE_CLOSING:
            with suppress(*_WHILE_CLOSING):
                await broker.client.close()
