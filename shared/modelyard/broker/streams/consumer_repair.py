"""Finds and replaces a consumer of the work stream that would never deliver a wake-up.

After a failed write, NATS 2.9 numbers an empty stream from 1 again, while its consumers keep their positions. A wake-up
behind its consumer is not delivered, and for as long as it is stored, NATS refuses every later one on its subject.
"""

from contextlib import suppress

from nats.js import JetStreamContext
from nats.js.errors import NotFoundError

from modelyard.broker.streams.topology import Consumer, declare_consumer


async def repair_consumer(js: JetStreamContext, consumer: Consumer, lease: float) -> bool:
    """Whether it was replaced. That loses nothing, because a work queue holds just what has not been acknowledged."""
    # It is missing if a worker has died in the middle of this function.
    with suppress(NotFoundError):
        if not await _skips_messages(js, consumer):
            return False
        await js.delete_consumer(consumer.stream, consumer.durable)
    await declare_consumer(js, consumer, lease)
    return True


async def _skips_messages(js: JetStreamContext, consumer: Consumer) -> bool:
    # The consumer is read first, so that what it delivers meanwhile cannot put it ahead.
    info = await js.consumer_info(consumer.stream, consumer.durable)
    state = (await js.stream_info(consumer.stream)).state
    if info.delivered and info.delivered.stream_seq > state.last_seq:
        return True
    try:
        oldest = await js.get_msg(consumer.stream, 1, consumer.subject, next=True)
    except NotFoundError:
        return False
    return bool(info.ack_floor and oldest.seq and oldest.seq <= info.ack_floor.stream_seq)
