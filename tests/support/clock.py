"""A clock for leases that a busy machine cannot push forward."""

import asyncio
import time
from contextlib import asynccontextmanager

from modelyard.system import clock

_TICK = 0.02


class LeaseClock:
    """It counts the ticks of the test's event loop, so no time passes while the services in that loop cannot run."""

    def __init__(self):
        self._now = time.time()
        self._is_stopped = False

    def __call__(self):
        return self._now

    def stop(self):
        """From now on only `advance` moves it."""
        self._is_stopped = True

    def advance(self, seconds):
        self._now += seconds

    @asynccontextmanager
    async def injected(self):
        ticking = asyncio.create_task(self._tick())
        try:
            with clock.injected(self):
                yield self
        finally:
            ticking.cancel()
            await asyncio.wait([ticking])

    async def _tick(self):
        while True:
            await asyncio.sleep(_TICK)
            if not self._is_stopped:
                self._now += _TICK
