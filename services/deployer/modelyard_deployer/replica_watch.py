"""Watches each running replica: kills one that hangs, and stops one that is leaving once its chats have ended."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp

from modelyard.broker.connection import BrokerError
from modelyard.errors import ModelyardError, with_hint
from modelyard.inference.draining import drain
from modelyard.inference.engine_client import EngineClient, EngineError, Load
from modelyard.runtimes.runtime import Runtime
from modelyard.system.cancellation import cancel_until_done
from modelyard.workers.logs import log_of
from modelyard_deployer.capacity import Capacity
from modelyard_deployer.plan import Situation
from modelyard_deployer.startup_check import smallest_request

# Rounds are counted, not seconds, so that a deployer that was itself stalled blames no engine.
_ROUND = 4.0
_QUIET_ROUNDS = 4
# An engine on a CPU that uses this share of a core is computing a long step.
_COMPUTING = 0.05


class Replica(NamedTuple):
    engine_id: str
    url: str
    is_leaving: bool


class _Activity(NamedTuple):
    load: Load | None
    """None if the engine's HTTP server did not answer."""
    cpu_seconds: float | None


class ReplicaWatch:
    def __init__(
        self, runtime: Runtime, capacity: Capacity, session: aiohttp.ClientSession, chat_timeout: float
    ) -> None:
        self._runtime = runtime
        self._capacity = capacity
        self._session = session
        self._chat_timeout = chat_timeout
        self._tasks: dict[Replica, asyncio.Task[None]] = {}
        self._users: dict[str, list[str]] = {}
        self._is_closed = False

    def follow(self, situations: list[Situation]) -> None:
        if self._is_closed:
            return
        self._users = {now.engine.engine_id: now.engine.user_ids for now in situations}
        routed = {url for now in situations for url in now.published}
        wanted: dict[Replica, Situation] = {}
        for now in (now for now in situations if now.is_lead):
            name = now.engine.engine_id
            serving = now.published | set(now.engine.answered).intersection(now.seen.urls)
            wanted |= {Replica(name, url, False): now for url in serving - {str(now.seen.service_url)}}
            wanted |= {Replica(name, url, True): now for url in set(now.seen.leaving) - routed}
        for replica, task in list(self._tasks.items()):
            if task.done() or replica not in wanted:
                self._tasks.pop(replica).cancel()
        for replica in wanted.keys() - self._tasks.keys():
            self._tasks[replica] = asyncio.create_task(self._watch(replica, wanted[replica]))

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.gather(*(cancel_until_done(task, 0.1) for task in self._tasks.values()))

    async def _watch(self, replica: Replica, now: Situation) -> None:
        name, url, is_leaving = replica
        engine = EngineClient(self._session, url, name)
        if is_leaving:
            await drain(engine, self._chat_timeout)
        else:
            await self._pause(replica, engine, now)
            while not await self._hangs(replica, engine, now):
                await self._pause(replica, engine, now)
            for log in map(log_of, self._users.get(name, [])):
                log.warning(f"The engine at {url} answers no request and makes no progress, so it is replaced")
        try:
            # The model may have been scaled up again while the replica drained.
            if not is_leaving or url in (await self._runtime.observe(name, await self._capacity.placed(name))).leaving:
                await self._runtime.stop_replica(name, url, is_hung=not is_leaving)
        except BrokerError:
            return
        except ModelyardError as error:
            log_of(now.state.submission_id).error(
                f"The engine at {url} could not be stopped. {with_hint(error.message, error.hint)}"
            )

    async def _pause(self, replica: Replica, engine: EngineClient, now: Situation) -> None:
        """One round, or with adapters on a CPU for as long as the engine makes progress, which proves as much.

        There, vLLM 0.32 exits if a probe shares a step with a request for a prompt's log-probabilities.
        """
        if not (now.engine.setup.adapter_rank and _is_on_cpu(now)):
            return await asyncio.sleep(_ROUND)
        before, after = None, await self._activity(replica, engine)
        while before is None or _has_progressed(before, after):
            await asyncio.sleep(_ROUND)
            before, after = after, await self._activity(replica, engine)
        return None

    async def _hangs(self, replica: Replica, engine: EngineClient, now: Situation) -> bool:
        """Sends a request of one token. While that waits, a busy engine shows progress and a hung one does not."""
        probe = asyncio.create_task(_ignoring_errors(smallest_request(engine, now.engine.setup.kind, 86400)))
        is_on_cpu = _is_on_cpu(now)
        try:
            await asyncio.wait([probe], timeout=_ROUND)
            before, quiet, stalled = None, 0, 0
            while not probe.done():
                if quiet >= _QUIET_ROUNDS or stalled >= max(self._chat_timeout / _ROUND, _QUIET_ROUNDS):
                    return True
                after, _ = await asyncio.gather(self._activity(replica, engine), asyncio.sleep(_ROUND))
                # If a pod does not answer at all, the network may be at fault. Its liveness probe decides.
                if _has_progressed(before, after) or (now.reservation.node and not after.load):
                    quiet = stalled = 0
                else:
                    quiet, stalled = 0 if _may_be_busy(before, after, is_on_cpu) else quiet + 1, stalled + 1
                before = after
            return False
        finally:
            probe.cancel()

    async def _activity(self, replica: Replica, engine: EngineClient) -> _Activity:
        cpu_seconds = await self._runtime.cpu_seconds(replica.engine_id, replica.url)
        try:
            return _Activity(await engine.load(timeout=_ROUND), cpu_seconds)
        except EngineError:
            return _Activity(None, cpu_seconds)


async def _ignoring_errors(request: Coroutine[Any, Any, None]) -> None:
    """An error is an answer too. The runtime notices an engine that has died."""
    with suppress(EngineError):
        await request


def _is_on_cpu(now: Situation) -> bool:
    return any("cpu" in devices for devices in now.reservation.devices or [])


def _has_progressed(before: _Activity | None, after: _Activity) -> bool:
    return bool(before and after.load and before.load and after.load.progress != before.load.progress)


def _may_be_busy(before: _Activity | None, after: _Activity, is_on_cpu: bool) -> bool:
    """Such an engine gets the whole chat timeout. A process that waits for a hung GPU uses a full core."""
    if not is_on_cpu:
        return bool(after.load and after.load.progress is None)
    if after.cpu_seconds is None:
        return True
    return bool(before and after.cpu_seconds - (before.cpu_seconds or 0) >= _COMPUTING * _ROUND)
