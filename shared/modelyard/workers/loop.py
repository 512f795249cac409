"""The one loop that feeds every stage from its consumers. All that touches a delivery is here."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import structlog
from faststream import AckPolicy
from faststream.message import StreamMessage
from faststream.nats import JStream, NatsMessage, PullSub
from nats.aio.msg import Msg

from modelyard.broker.buckets.claims import ClaimLost, Claims
from modelyard.broker.connection import Broker, BrokerError
from modelyard.broker.streams import topology
from modelyard.broker.streams.consumer_repair import repair_consumer
from modelyard.settings import Settings
from modelyard.workers.attempt import Attempt
from modelyard.workers.health import Health
from modelyard.workers.logs import only_for_operators
from modelyard.workers.slots import Slots
from modelyard.workers.target import AnyStage

_UNSETTLED_DELAY = 2.0


async def _undecoded(message: StreamMessage[Msg]) -> bytes:
    """The body is read with the rest of the state. Decoding it here would drop a malformed one unanswered."""
    return b""


class WorkerLoop:
    def __init__(self, stage: AnyStage, broker: Broker, claims: Claims, settings: Settings, health: Health) -> None:
        self._stage = stage
        self._broker = broker
        self._claims = claims
        self._settings = settings
        self._health = health
        self._consumers = [consumer for consumer in topology.CONSUMERS if consumer.stage == stage.name]
        self._slots = Slots(stage.slots)
        self._running: dict[Attempt, asyncio.Event] = {}
        self._draining = False
        self._drained = asyncio.Event()

    async def subscribe(self) -> None:
        async def handle(message: NatsMessage) -> None:
            await self._handle(message.raw_message)

        for consumer in self._consumers:
            await topology.declare_consumer(self._broker.js, consumer, self._settings.lease)
            # A subscriber for each slot. FastStream's `max_workers` would prefetch messages that get no heartbeat.
            for _ in range(self._stage.slots):
                self._broker.faststream.subscriber(
                    consumer.subject,
                    stream=JStream(consumer.stream, declare=False),
                    durable=consumer.durable,
                    pull_sub=PullSub(batch_size=1, timeout=2),
                    # The automatic policies terminate a message on error, or burn its deliveries at once.
                    ack_policy=AckPolicy.MANUAL,
                    decoder=_undecoded,
                    no_reply=True,
                )(handle)

    async def repair_consumers(self) -> None:
        for consumer in (consumer for consumer in self._consumers if consumer.stream == topology.WORK):
            if await repair_consumer(self._broker.js, consumer, self._settings.lease):
                structlog.get_logger().warning(f"Replaced the consumer {consumer.durable}, which had lost its position")

    async def drain(self) -> None:
        """Take no more work, give running jobs their time, and hand back the rest. FastStream would not nak them."""
        self._draining = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._all_settled(), self._settings.drain_timeout)
        for attempt in self._running:
            attempt.hand_back()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._all_settled(), 10)
        self._drained.set()

    async def _all_settled(self) -> None:
        for settled in list(self._running.values()):
            await settled.wait()

    async def _handle(self, message: Msg) -> None:
        await self._slots.run(self._settle(message))
        # This subscriber fetches nothing until its handler returns, which leaves the queue to workers that can work.
        if self._draining:
            await self._drained.wait()
        elif self._stage.needs_readiness:
            await self._health.wait_until_ready()

    async def _settle(self, message: Msg) -> None:
        async with self._heartbeat(message):
            # A stage has several feeds, so a delivery may have to wait for a slot.
            await self._slots.take()
            if self._draining or (self._health.problem and self._stage.needs_readiness):
                with suppress(BrokerError):
                    await message.nak(delay=0.1)
            else:
                await self._attempt(message)

    async def _attempt(self, message: Msg) -> None:
        key = message.subject.rpartition(".")[2]
        attempt = Attempt(self._stage, key, self._broker, self._claims, self._settings, self._health)
        log = only_for_operators(attempt.log).bind(stage=self._stage.name)
        self._running[attempt] = asyncio.Event()
        try:
            delay = await attempt.run()
            await (message.ack() if delay is None else message.nak(delay=delay))
        except ClaimLost:
            log.warning("Another worker has taken this job over")
        except Exception as error:
            log.warning("Could not settle the job; it will come again", exc_info=not isinstance(error, BrokerError))
            with suppress(BrokerError):
                await message.nak(delay=_UNSETTLED_DELAY)
        finally:
            self._running.pop(attempt).set()

    @asynccontextmanager
    async def _heartbeat(self, message: Msg) -> AsyncIterator[None]:
        async def beat() -> None:
            while True:
                await asyncio.sleep(self._settings.lease / 4)
                with suppress(BrokerError):
                    await message.in_progress()

        beating = asyncio.create_task(beat())
        try:
            yield
        finally:
            beating.cancel()
