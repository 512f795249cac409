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
from modelyard.broker.buckets.artifacts import ArtifactEntry, Registry
from modelyard.broker.buckets.bucket import ONLY, Table
from modelyard.broker.buckets.claims import Claim, Claims
from modelyard.broker.buckets.distributed_locks import Lock, Locks
from modelyard.broker.buckets.keys import Keys, StoredKey
from modelyard.broker.buckets.ratings import PackedStandings, Ratings
from modelyard.broker.connection_options import NatsAccess, fault_of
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
        self.tables: list[Table[Any]] = []

        self.events = EventLog(self.js)
        self.journal = Journal(self.js)
        self.aliases = Aliases(self._table("aliases", Alias), self.events)
        self.claims = Claims(self._table("claims", Claim), settings.lease)
        self.artifacts = Registry(self._table("artifacts", ArtifactEntry))
        self.ledger = self._table("ledger", Ledger)
        self.hardware = self._table("hardware", Hardware)
        self.endpoints = self._table("endpoints", rows.Endpoints)
        self.steering = self._table("steering", rows.Steering)
        self.conditions = self._table("conditions", rows.Condition)
        self.tokens = self._table("tokens", rows.SubmissionToken)
        self.credentials = self._table("credentials", rows.Credential)
        self.keys = Keys(self._table("keys", StoredKey))
        self.sessions = self._table("sessions", rows.Session, ttl=rows.SESSION_TIME)
        self.storage = self._table("storage", rows.Storage)
        self.locks = Locks(self._table("locks", Lock), settings.lease)
        self.battles = BattleLog(self.js)
        self.open_battles = self._table("open_battles", rows.OpenBattle, ttl=rows.VOTING_TIME)
        self.ratings = Ratings(self._table("ratings", PackedStandings))
        self.workers = self._table("workers", rows.Presence, ttl=rows.PRESENCE_TTL)
        self._installation = self._table("installation", rows.Installation)

    async def declare(self) -> None:
        await topology.declare_streams(self.js, self._replicas)
        fresh = rows.Installation(id=uuid.uuid4().hex[:12])
        found = await self._installation.change(ONLY, lambda old: old or fresh)
        self.installation = (found or fresh).id

    def _table(self, name: str, row: type[Row], ttl: float | None = None) -> Table[Row]:
        table = Table(self.js, name, row, self._replicas, ttl)
        self.tables.append(table)
        return table


@asynccontextmanager
async def connect(
    settings: Settings, on_fault: Callable[[OperatorError], None] = lambda _: None
) -> AsyncIterator[Broker]:
    """Waits for as long as NATS is away or refuses, saying so. `on_fault` hears of each failed attempt."""
    access = NatsAccess(settings)
    log = structlog.get_logger()
    complaints: set[str] = set()

    async def complain(error: Exception) -> None:
        fault = error if isinstance(error, OperatorError) else fault_of(error)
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
                    raise fault_of(broker.client.last_error or error) from error
                # While the client reconnects, its own errors say more.
                if broker.client.is_connected:
                    await complain(topology.jetstream_fault(error))
                await asyncio.sleep(1)
        yield broker
    finally:
        try:
            await asyncio.wait_for(faststream.stop(), 3)
        except _WHILE_CLOSING:
            with suppress(*_WHILE_CLOSING):
                await broker.client.close()
