"""Takes an ended submission off its engine, and removes the engine if that was its last user. Idempotent."""

from collections.abc import Awaitable, Callable

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.buckets.costs import Costs
from modelyard.broker.buckets.engines import EngineRegistry
from modelyard.broker.connection import Broker
from modelyard.domain.engines.cost import Amount
from modelyard.domain.submissions.events import Checked
from modelyard.domain.submissions.state import State
from modelyard.runtimes.runtime import Runtime

BeforeStop = Callable[[str], Awaitable[None]]
"""It gets the id of an engine that is about to be stopped."""


class EngineRemoval:
    def __init__(self, broker: Broker, runtime: Runtime) -> None:
        self._runtime = runtime
        self._engines = EngineRegistry(broker.bucket(catalog.ENGINES))
        self._costs = Costs(self._engines, broker.bucket(catalog.COSTS), broker.bucket(catalog.ENGINE_COSTS))
        self._conditions = broker.bucket(catalog.CONDITIONS)
        self._endpoints = broker.bucket(catalog.ENDPOINTS)
        self._ledger = broker.bucket(catalog.LEDGER)

    async def leave(self, state: State, before_stop: BeforeStop | None = None) -> list[str]:
        """Returns the ids of the engines that were stopped."""
        name, unused = state.submission_id, []
        for found in (engine for engine in await self._engines.all() if engine.user(name)):
            engine = await self._engines.leave(found.engine_id, name, was_checked=state.get(Checked) is not None)
            if engine:
                await self._costs.book(engine, is_running=await self._is_running(engine.engine_id))
            if engine and engine.phase == "condemned":
                unused.append(engine.engine_id)
        # An engine without a row is named by its only user.
        if await self._engines.get(name) is None:
            unused.append(name)
        if before_stop:
            for engine_id in unused:
                await before_stop(engine_id)
        await self._endpoints.delete(name)
        stopped = [engine_id for engine_id in unused if await self._remove(engine_id)]
        await self._conditions.delete(name)
        return stopped

    async def _remove(self, engine_id: str) -> bool:
        was_running = await self._is_running(engine_id)
        stopped = await self._runtime.stop(engine_id)
        # Release the reservation only now: the memory is not free while the engine runs.
        await self._ledger.change(SINGLE_ROW, lambda ledger: ledger and ledger.without(engine_id))
        if engine := await self._engines.get(engine_id):
            await self._costs.book(engine, Amount(), is_running=was_running)
            await self._engines.forget(engine_id)
        return stopped

    async def _is_running(self, engine_id: str) -> bool:
        """Pods run on while the services are down."""
        return self._runtime.name != "process" or bool((await self._runtime.observe(engine_id, 1)).up)
