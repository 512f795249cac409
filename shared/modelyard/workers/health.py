"""Whether this process can do its work, and if not, why."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import structlog

from modelyard.broker.connection import BrokerError
from modelyard.errors import ModelyardError, OperatorError, with_hint
from modelyard.system.retry import as_modelyard_error

Probe = Callable[[], Awaitable[object]]
_STARTING = OperatorError("starting", "The service is starting.")
_PROBE_INTERVAL = 2
_LONGEST_PAUSE = 60


class Health:
    def __init__(self) -> None:
        self.probes: list[Probe] = []
        self.problem: ModelyardError | None = _STARTING
        self.changed = asyncio.Event()
        self.poison_job_lock = asyncio.Lock()
        """Held by the one job that this process runs although it may kill it."""
        self._ready = asyncio.Event()
        self._unready = asyncio.Event()

    async def wait_until_ready(self) -> None:
        await self._ready.wait()

    def turn_unready(self, problem: ModelyardError) -> None:
        if self.problem is None or self.problem.message != problem.message:
            structlog.get_logger().error(
                f"Taking no work: {with_hint(problem.message, problem.hint)}", code=problem.code
            )
        self.problem = problem
        self._ready.clear()
        self._unready.set()
        self.changed.set()

    async def check(self) -> bool:
        """Run every probe, and turn unready if one fails."""
        try:
            for probe in self.probes:
                await probe()
        except BrokerError:
            # NATS is unavailable, which says nothing about what was probed. The health port reports it.
            return self.problem is None
        except Exception as error:
            self.turn_unready(as_modelyard_error(error))
            return False
        return True

    async def keep(self) -> None:
        """Probe for as long as there is a problem."""
        pause = 0.0
        while True:
            if await self.check():
                structlog.get_logger().info("Ready")
                self.problem = None
                self._unready.clear()
                self._ready.set()
                self.changed.set()
                ready_since = time.monotonic()
                await self._unready.wait()
                # No probe sees some faults, such as a disk too full for one model, so they come straight back.
                is_back = time.monotonic() - ready_since < _LONGEST_PAUSE
                pause = min(2 * pause + 1, _LONGEST_PAUSE) if is_back else 1
                await asyncio.sleep(pause)
            else:
                await asyncio.sleep(_PROBE_INTERVAL)
