"""Waits for the chats of a replica that has been taken out of routing, so that stopping it cuts none of them."""

import asyncio
from contextlib import suppress

from modelyard.inference.engine_client import EngineClient, EngineError

# Gateways follow a change of routing within a second, and a chat then needs a moment to reach its engine.
_ROUTING_DELAY = 2.0
_POLL = 0.25
_METRICS_TIMEOUT = 10


async def wait_for_routing() -> None:
    await asyncio.sleep(_ROUTING_DELAY)


async def drain(engine: EngineClient, timeout: float, *, was_idle: bool = False) -> None:
    """Returns when the engine is idle or gone, or after the timeout.

    An engine without metrics gets all that time, unless it `was_idle` when it was taken out of routing.
    """
    await wait_for_routing()
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while await _is_in_use(engine, was_idle):
                await asyncio.sleep(_POLL)


async def _is_in_use(engine: EngineClient, was_idle: bool) -> bool:
    try:
        requests = (await engine.load(timeout=_METRICS_TIMEOUT)).requests
    except EngineError as error:
        return error.code == "engine_timeout"
    return not was_idle if requests is None else requests > 0
