import asyncio
import json

import nats as nats_py
import pytest
from structlog.testing import capture_logs

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.rows import PRESENCE_TTL
from modelyard.broker.connection import connect
from modelyard.broker.provisioning import provision
from modelyard.broker.streams import topology
from modelyard.errors import OperatorError
from modelyard.settings import Settings
from tests.support import samples
from tests.support.ports import held_port
from tests.support.waiting import eventually


async def alter(broker, stream, **changes):
    config = (await broker.js.stream_info(stream)).config
    await broker.js.update_stream(config, **changes)


async def test_work_is_counted_before_any_worker_has_run(settings):
    changes = await provision(settings)
    assert changes == [f"Created the consumer {consumer.durable}" for consumer in topology.CONSUMERS]
    async with connect(settings) as broker:
        streams = {stream.config.name for stream in await broker.js.streams_info()}
        assert streams == {stream.name for stream in topology.STREAMS} | {spec.stream for spec in catalog.ALL}
        await broker.events.append("a_v1", samples.submitted())
        assert (await broker.js.consumer_info(topology.EVENTS, "upload")).num_pending == 1
    assert await provision(settings) == []


async def test_an_update_keeps_events_positions_and_the_operators_own_options(settings, broker):
    await provision(settings)
    for name in ("a_v1", "b_v1"):
        await broker.events.append(name, samples.submitted())
    [message] = await (await broker.js.pull_subscribe_bind("upload", topology.EVENTS)).fetch(1)
    await message.ack_sync()
    await alter(broker, topology.EVENTS, max_age=3600, description="ours")
    await alter(broker, topology.LOGS, max_msgs_per_subject=5)
    await alter(broker, catalog.WORKERS.stream, max_age=600, duplicate_window=120)

    changes = await provision(settings.model_copy(update={"lease": 7}))

    assert changes[:3] == [
        "Changed the stream MODELYARD: max_age",
        "Changed the stream MODELYARD_LOGS: max_msgs_per_subject",
        "Changed the stream KV_modelyard_workers: max_age, duplicate_window",
    ]
    assert changes[3:] == [f"Changed the consumer {consumer.durable}" for consumer in topology.CONSUMERS]
    events, upload = await broker.js.stream_info("MODELYARD"), await broker.js.consumer_info("MODELYARD", "upload")
    assert (events.state.messages, events.config.max_age, events.config.description) == (2, 0, "ours")
    assert (upload.config.ack_wait, upload.num_pending) == (7, 1)
    assert (await broker.js.stream_info(catalog.WORKERS.stream)).config.max_age == PRESENCE_TTL


async def test_a_log_that_would_lose_events_to_the_limits_is_left_alone(settings):
    async with await nats_py.connect(settings.nats_url.get_secret_value()) as client:
        js = client.jetstream()
        await js.add_stream(name=topology.EVENTS, subjects=["modelyard.*.*"])
        for number in range(2):
            await js.publish("modelyard.submitted.a_v1", json.dumps({"number": number}).encode())
        with pytest.raises(OperatorError, match="does not enforce one message per subject"):
            await provision(settings)
        assert (await js.stream_info(topology.EVENTS)).state.messages == 2


async def test_replicas_on_a_single_server_are_named_as_the_fault(settings):
    with pytest.raises(OperatorError) as caught:
        await provision(settings.model_copy(update={"nats_replicas": 3}))
    assert caught.value.code == "broker_misconfigured"
    assert "MODELYARD_NATS_REPLICAS" in caught.value.hint


async def test_it_waits_for_a_server_that_is_starting(settings, nats):
    nats.stop()
    with capture_logs() as complaints:
        provisioning = asyncio.create_task(provision(settings))
        await eventually(lambda: complaints)
    await asyncio.to_thread(nats.start)
    assert "Created the consumer upload" in await provisioning


async def test_it_gives_up_on_a_server_that_never_comes():
    with pytest.raises(OperatorError, match="NATS is not answering") as caught:
        await provision(Settings(nats_url=f"nats://127.0.0.1:{held_port()}"), patience=0.2)
    assert caught.value.code == "broker_unavailable"
