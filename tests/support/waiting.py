"""Tests wait on conditions, never on fixed sleeps."""

import asyncio
import inspect
import itertools
import time


def wait_for(condition, timeout=90, what=None):
    """The condition's first true value."""
    deadline, pauses = time.monotonic() + timeout, _pauses()
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or _source(condition)}"
        time.sleep(next(pauses))
    return value


async def eventually(condition, timeout=60, what=None):
    """`wait_for` inside an event loop; the condition may be async."""
    deadline, pauses = time.monotonic() + timeout, _pauses()
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"timed out waiting for {what or _source(condition)}"
        await asyncio.sleep(next(pauses))


def _pauses():
    """Short at first, for what is nearly done. Then longer, so that asking does not slow down what is asked about."""
    yield from (0.005, 0.005, 0.01, 0.01, 0.01)
    yield from itertools.repeat(0.02, 25)
    yield from itertools.repeat(0.05)


def _source(function):
    try:
        return inspect.getsource(function).strip()
    except (OSError, TypeError):
        return repr(function)
