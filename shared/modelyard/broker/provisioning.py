"""Creates and updates streams, buckets and consumers in NATS. An autoscaler needs a consumer before its worker runs."""

import asyncio
from typing import Any

import structlog
from nats.js.errors import NotFoundError

from modelyard.broker.buckets import catalog
from modelyard.broker.connection import Broker, BrokerError, connect
from modelyard.broker.streams import topology
from modelyard.broker.streams.snapshots import ask
from modelyard.errors import OperatorError
from modelyard.settings import Settings
from modelyard.system.cancellation import cancel_until_done

Config = dict[str, Any]
"""A stream's config as raw JSON. nats-py's own type would drop the options that it does not know."""

# Whatever else an operator has set, such as placement or compression, stays.
_OURS = ("subjects", "max_msgs_per_subject", "max_age", "max_bytes", "discard", "discard_new_per_subject")
_MAX_WAIT = 300
_NANOSECONDS = 10**9


async def provision(settings: Settings, patience: float = _MAX_WAIT) -> list[str]:
    """Returns the changes made. Waits for a NATS that is starting, but not for one that refuses the connection."""
    changes: list[str] = []
    last_fault = OperatorError("broker_unavailable", "NATS is not answering.", "Check MODELYARD_NATS_URL.")
    is_over = asyncio.Event()

    def note(fault: OperatorError) -> None:
        nonlocal last_fault
        if not is_over.is_set():
            last_fault = fault
        if fault.code != "broker_unavailable":
            is_over.set()

    async def work() -> None:
        # Connecting refuses an event log that lacks its limits, so no update below can delete from it.
        async with connect(settings, note) as broker:
            while True:
                try:
                    return await _bring_up_to_date(broker, settings, changes)
                except BrokerError as error:
                    fault = topology.jetstream_error(error)
                    if fault.message != last_fault.message:
                        structlog.get_logger().warning(f"{fault.message}; trying again", code=fault.code)
                    note(fault)
                    await asyncio.sleep(1)

    working = asyncio.create_task(work())
    working.add_done_callback(lambda _: is_over.set())
    deadline = asyncio.get_running_loop().call_later(patience, is_over.set)
    try:
        await is_over.wait()
    finally:
        deadline.cancel()
        await cancel_until_done(working, 1)
    if working.cancelled():
        raise last_fault
    working.result()
    return changes


async def _bring_up_to_date(broker: Broker, settings: Settings, changes: list[str]) -> None:
    wanted: dict[str, Config] = {
        str(stream.name): {key: value for key, value in stream.as_dict().items() if key in _OURS}
        for stream in topology.STREAMS
    }
    for spec in catalog.ALL:
        await broker.bucket(spec).declare()
        wanted[spec.stream] = {"max_age": int((spec.ttl or 0) * _NANOSECONDS)}
    # The default of one replica must not reduce a cluster's replicas.
    replicas = {"num_replicas": settings.nats_replicas} if "nats_replicas" in settings.model_fields_set else {}
    for name, config in wanted.items():
        changes += await _update_stream(broker, name, config | replicas)
    for consumer in topology.CONSUMERS:
        changes += await _update_consumer(broker, consumer, settings.lease)


async def _update_stream(broker: Broker, name: str, wanted: Config) -> list[str]:
    found: Config = (await ask(broker.client, f"STREAM.INFO.{name}"))["config"]
    # The server leaves out what is false.
    changed = {key: value for key, value in wanted.items() if found.get(key, False) != value}
    if not changed:
        return []
    if 0 < changed.get("max_age", 0) < found.get("duplicate_window", 0):
        changed["duplicate_window"] = changed["max_age"]
    await ask(broker.client, f"STREAM.UPDATE.{name}", found | changed)
    return [f"Changed the stream {name}: {', '.join(changed)}"]


async def _update_consumer(broker: Broker, consumer: topology.Consumer, lease: float) -> list[str]:
    try:
        before = (await broker.js.consumer_info(consumer.stream, consumer.durable)).config
    except NotFoundError:
        before = None
    after = await topology.declare_consumer(broker.js, consumer, lease)
    return [] if after == before else [f"{'Changed' if before else 'Created'} the consumer {consumer.durable}"]
