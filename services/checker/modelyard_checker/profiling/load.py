"""A closed-loop load generator: a fixed number of requests is in flight, and each is replaced when it ends.

The load never drains between levels, and a request is timed only if its level held from its start to its end.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from modelyard_checker.profiling.curve import Timings
from modelyard_checker.profiling.search import Budget

Send = Callable[[], Awaitable[object]]
Choose = Callable[[Timings, int, Budget], int | None]
"""Picks the next concurrency from the timings, the current concurrency and the remaining budget. None stops."""


class ClosedLoop:
    def __init__(self, budget: Budget) -> None:
        self.timings: dict[int, list[float]] = {}
        self.left = budget
        self.concurrency = 1
        self._in_flight: set[asyncio.Task[float]] = set()
        self._timed: deque[asyncio.Task[float]] = deque()
        self._burst: set[asyncio.Task[float]] = set()

    async def run(self, send: Send, choose: Choose) -> None:
        """Run until `choose` stops or the budget is spent. A failed request raises, and `run` can be called again."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + self.left.seconds
        ended: asyncio.Queue[asyncio.Task[float]] = asyncio.Queue()

        async def timed() -> float:
            started = clock()
            await send()
            return clock() - started

        def start() -> asyncio.Task[float]:
            task = asyncio.create_task(timed())
            task.add_done_callback(ended.put_nowait)
            return task

        try:
            async with asyncio.timeout_at(deadline) as limit:
                while self._fill(start):
                    has_new_timings = self._take(await ended.get())
                    self.left = self.left._replace(seconds=deadline - clock())
                    chosen = choose(self.timings, self.concurrency, self.left) if has_new_timings else self.concurrency
                    if chosen is None:
                        return
                    if chosen != self.concurrency:
                        self.concurrency = chosen
                        self._timed.clear()
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            self.left = self.left._replace(seconds=deadline - clock())
            await self._cancel_all()

    def _fill(self, start: Callable[[], asyncio.Task[float]]) -> bool:
        """Start the missing requests. False if the budget has too few left for this concurrency."""
        missing = max(self.concurrency - len(self._in_flight), 0)
        if missing > self.left.requests:
            return False
        started = [start() for _ in range(missing)]
        self._in_flight.update(started)
        self.left = self.left._replace(requests=self.left.requests - missing)
        if missing > max(self.concurrency / 3, 1):
            # Prompts that arrive together queue at the engine. Time nothing until one of them has ended.
            self._burst = set(started)
        elif missing == 1 and not self._burst:
            self._timed += started
        return True

    def _take(self, task: asyncio.Task[float]) -> bool:
        """Whether there are new timings. They are recorded in start order, to avoid a bias towards fast requests."""
        self._in_flight.remove(task)
        task.result()
        if task in self._burst:
            self._burst.clear()
        waiting = len(self._timed)
        while self._timed and self._timed[0] not in self._in_flight:
            self.timings.setdefault(self.concurrency, []).append(self._timed.popleft().result())
        return len(self._timed) < waiting

    async def _cancel_all(self) -> None:
        tasks, self._in_flight = self._in_flight, set()
        self._timed.clear()
        self._burst.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
