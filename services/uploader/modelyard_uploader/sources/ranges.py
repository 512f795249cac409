"""Fetches the ranges of one file in parallel, and gives their bytes in order."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator

RANGE = 8 * 2**20

Fetch = Callable[[int, int], Iterator[bytes]]
"""From a start and an end to the bytes between them."""
_Arrivals = queue.SimpleQueue[bytes | Exception | None]


def in_order(fetch: Fetch, start: int, end: int, connections: int) -> Iterator[bytes]:
    """A range begins only when an earlier one has been consumed, so at most `connections` of them are in memory."""
    abandoned = threading.Event()
    window: deque[_Arrivals] = deque()

    def fill(arrivals: _Arrivals, first: int) -> None:
        try:
            for chunk in fetch(first, min(first + RANGE, end)):
                if abandoned.is_set():
                    return
                arrivals.put(chunk)
        except Exception as error:
            arrivals.put(error)
        arrivals.put(None)

    try:
        for first in range(start, end, RANGE):
            if len(window) == connections:
                yield from _drain(window.popleft())
            window.append(_Arrivals())
            threading.Thread(target=fill, args=(window[-1], first), daemon=True).start()
        while window:
            yield from _drain(window.popleft())
    finally:
        abandoned.set()


def _drain(arrivals: _Arrivals) -> Iterator[bytes]:
    while (item := arrivals.get()) is not None:
        if isinstance(item, Exception):
            raise item
        yield item
