"""The clock by which claims and distributed locks expire. A test injects its own to decide when a lease ends."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_sources: list[Callable[[], float]] = [time.time]


def now() -> float:
    """Seconds since the epoch, because workers on different machines compare these times."""
    return _sources[-1]()


@contextmanager
def injected(source: Callable[[], float]) -> Iterator[None]:
    """Applies to the whole process: all who read a lease must agree on the time."""
    _sources.append(source)
    try:
        yield
    finally:
        _sources.remove(source)
