"""A running process gets over what NATS leaves behind after a failed write."""

import shutil
from contextlib import contextmanager, suppress

import pytest

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.rows import Endpoints
from modelyard.broker.connection import BrokerError
from modelyard.broker.streams import topology
from modelyard.broker.streams.consumer_repair import repair_consumer
from modelyard.workers.service import running
from modelyard.workers.stage import Stage
from tests.support.waiting import eventually

[WAKES] = [consumer for consumer in topology.CONSUMERS if consumer.durable == "upload-wake"]


@contextmanager
def files_of(nats, stream):
    """While the server is stopped. It is asked to stop, so that it saves its consumers' positions."""
    folder = nats.log.parent / "jetstream" / "$G" / "streams" / stream
    if not folder.exists():
        pytest.skip("the server's files are in a container")
    nats.process.terminate()
    nats.process.wait()
    yield folder
    nats.start()


async def until_it_answers(broker):
    async def answers():
        with suppress(BrokerError):
            return broker.client.stats["reconnects"] and await broker.js.account_info()

    await eventually(answers)


async def all_wakes_are_taken(broker):
    async def is_empty():
        return (await broker.js.stream_info(topology.WORK)).state.messages == 0

    await eventually(is_empty)


async def test_a_bucket_whose_description_was_not_written_is_opened_again(broker, nats):
    bucket, row = broker.bucket(catalog.ENDPOINTS), Endpoints(urls=["a"])
    await bucket.declare()
    with files_of(nats, catalog.ENDPOINTS.stream) as folder:
        (folder / "meta.sum").write_bytes(b"")
    await until_it_answers(broker)
    await bucket.put("a", row)
    assert await bucket.items() == {"a": row}


def worker(settings):
    """It acknowledges each wake, because no submission exists."""

    async def setup(service):
        await service.add_stage(Stage("upload", pytest.fail, 1))

    return running("uploader", setup, settings.model_copy(update={"lease": 1}))


async def wake(broker, count):
    for number in range(count):
        await broker.events.wake("upload", f"job-{number}")


async def reset_the_work_stream(broker, nats):
    with files_of(nats, topology.WORK) as folder:
        shutil.rmtree(folder / "msgs")
    await until_it_answers(broker)


async def test_a_running_worker_is_woken_although_its_consumer_is_ahead_of_the_stream(settings, broker, nats):
    async with worker(settings):
        await wake(broker, 3)
        await all_wakes_are_taken(broker)
        await reset_the_work_stream(broker, nats)
        await wake(broker, 1)
        await all_wakes_are_taken(broker)


async def test_skipped_wakes_are_found_after_the_stream_has_caught_up(settings, broker, nats):
    async with worker(settings):
        await wake(broker, 3)
        await all_wakes_are_taken(broker)
    await reset_the_work_stream(broker, nats)
    await wake(broker, 5)
    async with worker(settings):
        await all_wakes_are_taken(broker)


async def test_a_sound_consumer_is_left_alone_and_a_missing_one_is_made(broker):
    assert await repair_consumer(broker.js, WAKES, 30)
    assert not await repair_consumer(broker.js, WAKES, 30)
    for name in ("done", "running", "done-later", "waiting"):
        await broker.events.wake("upload", name)
    done, _, done_later = await (await broker.js.pull_subscribe_bind(WAKES.durable, WAKES.stream)).fetch(3, timeout=60)
    await done.ack_sync()
    await done_later.ack_sync()

    async def two_are_left():
        return (await broker.js.stream_info(topology.WORK)).state.messages == 2

    await eventually(two_are_left)
    assert not await repair_consumer(broker.js, WAKES, 30)
