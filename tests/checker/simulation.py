"""The profile's real load and search, against simulated engines on a simulated clock.

`python -m tests.checker.simulation` prints the figures of docs/explanation/measuring.md.
"""

import asyncio
import heapq
import itertools
import random
import selectors
from functools import cache

import numpy as np

from modelyard_checker.profiling.curve import levels_of, throughput_at
from modelyard_checker.profiling.load import ClosedLoop
from modelyard_checker.profiling.search import Budget, next_concurrency

TARGET = 3.7
NOISE = 0.08
# Mean latency by batch size of a 13B model on an RTX A5000, as Chaiverse recorded it.
_RECORDED = {1: 1.6332, 3: 2.7559, 5: 4.0556, 6: 4.8211, 8: 6.4525, 10: 8.3167, 1000: 931}
_TABLE = np.interp(range(1001), list(_RECORDED), list(_RECORDED.values())).tolist()


def recorded(in_flight):
    return _TABLE[in_flight]


def straight(in_flight):
    return 1 + 2.7 * in_flight / 60


@cache
def stretched(in_flight):
    """The recorded curve on hardware that takes 13.5 times the load."""
    place = in_flight * true_figure(recorded) * TARGET / 60
    return float(np.interp(place, list(_RECORDED), list(_RECORDED.values())))


def saturating(in_flight):
    """Flat at first, and then proportional to the load."""
    return (1.5**3 + (3.7**3 - 1.5**3) * (in_flight / 60) ** 3) ** (1 / 3)


@cache
def true_figure(curve):
    loads = range(1, 200)
    return float(np.interp(TARGET, [curve(load) for load in loads], loads)) / TARGET


class _Skipping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing is left to wait for"
        self.now += timeout
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to whatever is due next."""

    def __init__(self):
        self._skipping = _Skipping()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.now


class AtArrival:
    """A request's latency is settled by how many are in flight when it arrives."""

    def __init__(self, curve, seed, noise=NOISE):
        self.curve, self.noise, self.random = curve, noise, random.Random(seed)
        self.in_flight = self.requests = self.most = 0

    async def send(self):
        self.requests += 1
        self.in_flight += 1
        self.most = max(self.most, self.in_flight)
        try:
            await self.work(self.random.gauss(1, self.noise))
        finally:
            self.in_flight -= 1

    async def work(self, size):
        await asyncio.sleep(size * self.curve(self.in_flight))


class Sharing(AtArrival):
    """Every request advances at the pace of those in flight at each moment, as in continuous batching."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._queue, self._order = [], itertools.count()
        self._progress, self._since, self._pace, self._timer = 0.0, 0.0, 0.0, None

    async def work(self, size):
        done = asyncio.get_running_loop().create_future()
        self._advance()
        heapq.heappush(self._queue, (self._progress + size, next(self._order), done))
        self._schedule()
        await done

    def _advance(self):
        now = asyncio.get_running_loop().time()
        self._progress, self._since = self._progress + (now - self._since) * self._pace, now

    def _schedule(self):
        if self._timer:
            self._timer.cancel()
        if self._queue:
            self._pace = 1 / self.curve(len(self._queue))
            delay = (self._queue[0][0] - self._progress) / self._pace
            self._timer = asyncio.get_running_loop().call_later(delay, self._finish)

    def _finish(self):
        self._advance()
        if not (done := heapq.heappop(self._queue)[2]).done():
            done.set_result(None)
        self._schedule()


def simulate(engine, *, requests=1000, seconds=3600, concurrency=256, choose=None):
    """The levels, and the simulated seconds that they took."""

    def search(timings, current, left):
        return next_concurrency(timings, current, TARGET, left)

    load, loop = ClosedLoop(Budget(seconds, requests, concurrency)), SimulatedLoop()
    try:
        loop.run_until_complete(load.run(engine.send, choose or search))
        return levels_of(load.timings), loop.time()
    finally:
        loop.close()


def share_within_5_percent(kind, curve, seeds, **budget):
    truth = true_figure(curve)
    figures = [throughput_at(simulate(kind(curve, seed), **budget)[0], TARGET) for seed in range(seeds)]
    return sum(figure is not None and abs(figure / truth - 1) <= 0.05 for figure in figures) / seeds


CASES = [(recorded, 60), (stretched, 300), (straight, 300), (saturating, 300)]

if __name__ == "__main__":
    for (curve, requests), kind in itertools.product(CASES, (AtArrival, Sharing)):
        share = share_within_5_percent(kind, curve, 1000, requests=requests)
        print(f"{curve.__name__}, {kind.__name__}, {requests} requests: {share:.1%} of 1,000 seeds", flush=True)
