"""A worker whose stage does no work: on Modelyard's loop, or as a bare JetStream consumer for comparison.

python -m benchmarks.scale.workers ours|bare STAGE SLOTS SECONDS
"""

import asyncio
import sys
from contextlib import suppress

import nats

from modelyard.settings import load_settings
from modelyard.workers.service import serve
from modelyard.workers.stage import Stage
from tests.support import samples

STAGES = {
    "upload": ("submitted", samples.uploaded()),
    "deploy": ("uploaded", samples.deployed()),
    "check": ("deployed", samples.checked()),
}


async def ours(stage, slots, seconds):
    async def run(_):
        await asyncio.sleep(seconds)
        return STAGES[stage][1]

    await serve(stage, lambda service: service.add_stage(Stage(stage, run, slots)), load_settings())


async def bare(stage, slots, seconds):
    """Fetch, publish, ack: no state, no claim and no cancelling."""
    js, (trigger, event) = (await nats.connect(load_settings().nats_url.get_secret_value())).jetstream(), STAGES[stage]

    async def slot():
        consumer = await js.pull_subscribe(f"modelyard.{trigger}.*", stage)
        while True:
            with suppress(TimeoutError):
                [message] = await consumer.fetch(1)
                await asyncio.sleep(seconds)
                await js.publish(message.subject.replace(trigger, event.event_name, 1), event.encode())
                await message.ack()

    await asyncio.gather(*(slot() for _ in range(slots)))


if __name__ == "__main__":
    kind, stage, slots, seconds = sys.argv[1:]
    asyncio.run({"ours": ours, "bare": bare}[kind](stage, int(slots), float(seconds)))
