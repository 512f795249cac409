"""Tests wait on conditions, never on fixed sleeps."""

import asyncio
import inspect
import time


def wait_for(condition, timeout=90, what=None):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or _source(condition)}"
        time.sleep(0.05)
    return value


async def eventually(condition, timeout=60, what=None):
    """`wait_for` inside an event loop; the condition may be async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"timed out waiting for {what or _source(condition)}"
        await asyncio.sleep(0.02)


def _source(function):
    try:
        return inspect.getsource(function).strip()
    except (OSError, TypeError):
        return repr(function)
