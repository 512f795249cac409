"""Cancelling a task again and again until it has ended."""

import asyncio
from typing import Any


async def cancel_until_done(task: asyncio.Future[Any], every: float) -> None:
    """Python 3.11's `wait_for`, which nats-py uses, drops a cancellation that arrives together with its result."""
    while task.cancel():
        await asyncio.wait([task], timeout=every)
