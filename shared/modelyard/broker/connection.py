"""One connection to NATS, and everything that is reached through it."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import nats.errors
import structlog
from faststream.nats import NatsBroker
from nats.aio.client import Client, ErrorCallback
from pydantic import BaseModel

from modelyard.broker.buckets import rows
from modelyard.broker.buckets.aliases import Alias, Aliases
from modelyard.broker.buckets.artifacts import ArtifactEntry, ArtifactRegistry
from modelyard.broker.buckets.bucket import SINGLE_ROW, Bucket
from modelyard.broker.buckets.claims import Claim, Claims
from modelyard.broker.buckets.distributed_locks import DistributedLocks, Lock
from modelyard.broker.buckets.keys import Keys, StoredKey
from modelyard.broker.buckets.ratings import PackedStandings, Ratings
from modelyard.broker.connection_options import ConnectionOptions, connection_error
from modelyard.broker.streams import topology
from modelyard.broker.streams.battle_log import BattleLog
from modelyard.broker.streams.event_log import EventLog
from modelyard.broker.streams.journal import Journal
from modelyard.domain.engines.ledger import Ledger
from modelyard.domain.engines.sizing import Hardware
from modelyard.errors import OperatorError
from modelyard.settings import Settings

Row = TypeVar("Row", bound=BaseModel)
BrokerError = nats.errors.Error
"""What any call raises while NATS is away."""


# nats-py writes what is pending to a connection that is lost; asyncio's TLS answers that with an AttributeError.
_WHILE_CLOSING = (BrokerError, OSError, AttributeError)


class _PatientBroker(NatsBroker):
    """FastStream's own callback raises on refused credentials, which ends the client's reconnecting for good."""

    def _log_connection_broken(self, error_cb: ErrorCallback | None = None) -> ErrorCallback:
        return error_cb or super()._log_connection_broken()


class Broker:
    def __init__(self, faststream: NatsBroker, client: Client, settings: Settings) -> None:
        self.faststream = faststream
        self.client = client
        self.js = client.jetstream()
        self._replicas = settings.nats_replicas
        self.installation = ""
        self.buckets: list[Bucket[Any]] = []

        self.events = EventLog(self.js)
        self.journal = Journal(self.js)
        self.aliases = Aliases(self._bucket("aliases", Alias), self.events)
        self.claims = Claims(self._bucket("claims", Claim), settings.lease)
        self.artifacts = ArtifactRegistry(self._bucket("artifacts", ArtifactEntry))
        self.ledger = self._bucket("ledger", Ledger)
        self.hardware = self._bucket("hardware", Hardware)
        self.endpoints = self._bucket("endpoints", rows.Endpoints)
        self.overrides = self._bucket("steering", rows.Overrides)
        self.conditions = self._bucket("conditions", rows.Condition)
        self.tokens = self._bucket("tokens", rows.SubmissionToken)
        self.credentials = self._bucket("credentials", rows.Credential)
        self.keys = Keys(self._bucket("keys", StoredKey))
        self.sessions = self._bucket("sessions", rows.Session, ttl=rows.SESSION_TIME)
        self.storage = self._bucket("storage", rows.Storage)
        self.locks = DistributedLocks(self._bucket("locks", Lock), settings.lease)
        self.battles = BattleLog(self.js)
        self.open_battles = self._bucket("open_battles", rows.OpenBattle, ttl=rows.VOTING_TIME)
        self.ratings = Ratings(self._bucket("ratings", PackedStandings))
        self.workers = self._bucket("workers", rows.Presence, ttl=rows.PRESENCE_TTL)
        self._installation = self._bucket("installation", rows.Installation)

    async def declare(self) -> None:
        await topology.declare_streams(self.js, self._replicas)
        fresh = rows.Installation(id=uuid.uuid4().hex[:12])
        found = await self._installation.change(SINGLE_ROW, lambda old: old or fresh)
        self.installation = (found or fresh).id

    def _bucket(self, name: str, row: type[Row], ttl: float | None = None) -> Bucket[Row]:
        bucket = Bucket(self.js, name, row, self._replicas, ttl)
        self.buckets.append(bucket)
        return bucket


@asynccontextmanager
async def connect(
    settings: Settings, on_fault: Callable[[OperatorError], None] = lambda _: None
) -> AsyncIterator[Broker]:
    """Waits for as long as NATS is away or refuses, saying so. `on_fault` hears of each failed attempt."""
    access = ConnectionOptions(settings)
    log = structlog.get_logger()
    complaints: set[str] = set()

    async def complain(error: Exception) -> None:
        fault = error if isinstance(error, OperatorError) else connection_error(error)
        on_fault(fault)
        if fault.message not in complaints:
            complaints.add(fault.message)
            log.warning(f"{fault.message}; trying again", code=fault.code, hint=fault.hint)
        with suppress(OperatorError):
            access.read_certificates()

    async def reconnected() -> None:
        complaints.clear()
        log.info("NATS is back")

    faststream = _PatientBroker(
        access.servers,
        security=access.security,
        # A client whose reconnects have run out stays alive, spins and ignores SIGTERM.
        max_reconnect_attempts=-1,
        reconnect_time_wait=1,
        # A server whose node has gone closes nothing, and by default would be missed only after six minutes.
        ping_interval=5,
        max_outstanding_pings=3,
        error_cb=complain,
        reconnected_cb=reconnected,
        # The worker loop has finished or handed back its jobs before the broker is stopped.
        graceful_timeout=1,
        logger=None,
    )
    broker = Broker(faststream, await faststream.connect(), settings)
    try:
        while not broker.installation:
            try:
                await broker.declare()
            except BrokerError as error:
                if broker.client.is_closed:
                    raise connection_error(broker.client.last_error or error) from error
                # While the client reconnects, its own errors say more.
                if broker.client.is_connected:
                    await complain(topology.jetstream_error(error))
                await asyncio.sleep(1)
        yield broker
    finally:
        try:
            await asyncio.wait_for(faststream.stop(), 3)
        except _WHILE_CLOSING:
            with suppress(*_WHILE_CLOSING):
                await broker.client.close()
