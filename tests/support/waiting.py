"""Tests wait on conditions, never on fixed sleeps."""

import asyncio
import inspect
import time


def wait_for(condition, timeout=90, what=None):
    """The condition's first true value."""
    started = asked = time.monotonic()
    while not (value := condition()):
        assert time.monotonic() < started + timeout, f"timed out waiting for {what or _source(condition)}"
        time.sleep(_pause(started, asked))
        asked = time.monotonic()
    return value


async def eventually(condition, timeout=60, what=None):
    """`wait_for` inside an event loop; the condition may be async."""
    started = time.monotonic()
    while True:
        asked = time.monotonic()
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < started + timeout, f"timed out waiting for {what or _source(condition)}"
        await asyncio.sleep(_pause(started, asked))


def _pause(started, asked):
    """It grows with the wait so far and with the cost of asking, so that asking leaves the processor to the work."""
    now = time.monotonic()
    return min(max(0.005, (now - started) / 10, 8 * (now - asked)), 0.1)


def _source(function):
    try:
        return inspect.getsource(function).strip()
    except (OSError, TypeError):
        return repr(function)
