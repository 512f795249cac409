"""Fetches the ranges of one file in parallel, and gives their bytes in order."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

RANGE = 8 * 2**20
# More ranges than a fast link needs would only cost memory. One is added for each 20 ms that the consumer has waited.
_FIRST_WINDOW = 4
_WAIT_TO_WIDEN = 0.02

Fetch = Callable[[int, int], Iterator[bytes]]
"""From a start and an end to the bytes between them."""
_Arrivals = queue.SimpleQueue[bytes | Exception | None]


def in_order(fetch: Fetch, start: int, end: int, connections: int) -> Iterator[bytes]:
    """At most `connections` ranges are in memory, because each keeps its place until it has been consumed."""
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

    starts, waited = deque(range(start, end, RANGE)), 0.0
    try:
        while starts or window:
            while starts and len(window) < min(_FIRST_WINDOW + int(waited / _WAIT_TO_WIDEN), connections):
                window.append(_Arrivals())
                threading.Thread(target=fill, args=(window[-1], starts.popleft()), daemon=True).start()
            asked = time.monotonic()
            was_late = window[0].empty()
            item = window[0].get()
            waited += time.monotonic() - asked if was_late else 0
            if isinstance(item, Exception):
                raise item
            if item is None:
                window.popleft()
            else:
                yield item
    finally:
        abandoned.set()
