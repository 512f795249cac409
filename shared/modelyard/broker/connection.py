"""One connection to NATS, and everything that is reached through it."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

import nats.errors
import structlog
from faststream.nats import NatsBroker
from nats.aio.client import Client
from pydantic import BaseModel

from modelyard.artifacts.registry import ArtifactEntry, Registry
from modelyard.broker import rows, topology
from modelyard.broker.claims import Claim, Claims
from modelyard.broker.event_log import EventLog
from modelyard.broker.journal import Journal
from modelyard.broker.table import Table
from modelyard.domain.sizing import Hardware
from modelyard.errors import OperatorError
from modelyard.runtimes.ledger import Ledger
from modelyard.settings import Settings

Row = TypeVar("Row", bound=BaseModel)
BrokerError = nats.errors.Error
"""What any call raises while NATS is away."""

ONLY = "only"
"""The key in a table of one row."""


class Broker:
    def __init__(self, faststream: NatsBroker, client: Client, settings: Settings) -> None:
        self.faststream = faststream
        self.client = client
        self.js = client.jetstream()
        self._replicas = settings.nats_replicas
        self.installation = ""

        self.events = EventLog(self.js)
        self.journal = Journal(self.js)
        self.claims = Claims(self._table("claims", Claim), settings.lease)
        self.artifacts = Registry(self._table("artifacts", ArtifactEntry))
        self.ledger = self._table("ledger", Ledger)
        self.hardware = self._table("hardware", Hardware)
        self.endpoints = self._table("endpoints", rows.Endpoints)
        self.steering = self._table("steering", rows.Steering)
        self.conditions = self._table("conditions", rows.Condition)
        self.tokens = self._table("tokens", rows.SubmissionToken)
        self.credentials = self._table("credentials", rows.Credential)
        self.workers = self._table("workers", rows.Presence, ttl=rows.PRESENCE_TTL)

    async def declare(self) -> None:
        await topology.declare_streams(self.js, self._replicas)
        fresh = rows.Installation(id=uuid.uuid4().hex[:12])
        found = await self._table("installation", rows.Installation).change(ONLY, lambda old: old or fresh)
        self.installation = (found or fresh).id

    def _table(self, name: str, row: type[Row], ttl: float | None = None) -> Table[Row]:
        return Table(self.js, name, row, self._replicas, ttl)


@asynccontextmanager
async def connect(settings: Settings) -> AsyncIterator[Broker]:
    """Waits for as long as NATS is away, saying so."""
    if settings.nats_url is None:
        raise OperatorError(
            "invalid_setting", "MODELYARD_NATS_URL is not set.", "Set it, or let `modelyard up` start a server."
        )
    log = structlog.get_logger()
    complaints: set[str] = set()

    async def complain(error: Exception) -> None:
        cause = str(error) or type(error).__name__
        if cause not in complaints:
            complaints.add(cause)
            log.warning("NATS is not answering; trying again until it does", cause=cause)

    async def reconnected() -> None:
        complaints.clear()
        log.info("NATS is back")

    faststream = NatsBroker(
        settings.nats_url.get_secret_value().split(","),
        # A client whose reconnects have run out stays alive, spins and ignores SIGTERM.
        max_reconnect_attempts=-1,
        reconnect_time_wait=1,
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
                await complain(RuntimeError(f"JetStream must be enabled and have a leader ({error})"))
                await asyncio.sleep(1)
        yield broker
    finally:
        try:
            await asyncio.wait_for(faststream.stop(), 3)
        except (TimeoutError, BrokerError):
            await broker.client.close()
