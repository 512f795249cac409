"""Torch gets as many threads as there are cores that other processes leave free.

A step is hundreds of short parallel operations. Each waits for its slowest thread, so one thread that shares its
core makes the step several times slower than it would be without that thread.
"""

import time

import psutil
import torch

_INTERVAL = 0.5


def threads_for(most: int, cores: int, used_by_others: float) -> int:
    return max(1, min(most, round(cores - used_by_others)))


class Threads:
    """Made and used on the thread that runs the model."""

    def __init__(self) -> None:
        self._most = torch.get_num_threads()
        self._cores = psutil.cpu_count() or 1
        self._clock, self._own = time.monotonic(), time.process_time()
        psutil.cpu_percent()

    def adjust(self) -> None:
        clock, own = time.monotonic(), time.process_time()
        if clock - self._clock < _INTERVAL:
            return
        others = self._cores * psutil.cpu_percent() / 100 - (own - self._own) / (clock - self._clock)
        self._clock, self._own = clock, own
        if (count := threads_for(self._most, self._cores, others)) != torch.get_num_threads():
            torch.set_num_threads(count)
