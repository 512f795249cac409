"""Sends an evaluation's requests to engines: it wakes them, waits for them, and paces the requests."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar
from weakref import WeakValueDictionary

import aiohttp

from modelyard.broker.streams.journal import Journal
from modelyard.domain.submissions.events import Deployed
from modelyard.domain.submissions.state import State
from modelyard.errors import TransientError
from modelyard.inference.engine_client import EngineError
from modelyard.inference.models import ServedModels
from modelyard.system.cancellation import Interruptible
from modelyard_evaluator.buckets import Buckets
from modelyard_evaluator.entrants import Unusable, require_live
from modelyard_evaluator.pacing import Pacer
from modelyard_evaluator.progress import Progress

T = TypeVar("T")
_POLL = 0.5
# In candidates. A few readings fill a step, and each holds a row of logits for every token.
_READING = 8
_ALONE = 10**6


def engine_id_of(state: State) -> str:
    return state.require(Deployed).engine_id or state.submission_id


class Engines:
    def __init__(self, models: ServedModels, buckets: Buckets, journal: Journal, timeout: float) -> None:
        self.models = models
        self.timeout = timeout
        self._buckets = buckets
        self._journal = journal
        self._in_flight: dict[Interruptible, str] = {}
        self._pacers: WeakValueDictionary[str, Pacer] = WeakValueDictionary()
        self._waiting: WeakValueDictionary[tuple[Progress, str], asyncio.Lock] = WeakValueDictionary()

    async def abandon_ended_models(self) -> None:
        """For a periodic loop. The engine of a model that has failed may never answer."""
        for name in set(self._in_flight.values()):
            try:
                require_live(await self.models.routing.state(name))
            except Unusable as ended:
                for flight in (flight for flight, model in self._in_flight.items() if model == name):
                    flight.interrupt(ended)

    async def is_awake(self, state: State) -> bool:
        return not (await self.models.routing.endpoints(state.submission_id)).sleep

    async def weight_of_reading(self, state: State) -> int:
        """As how many candidates a request for a prompt's log-probabilities counts.

        With slots for adapters, vLLM's CPU build 0.32 exits if such a request shares a step with another.
        """
        deployed = state.require(Deployed)
        if deployed.engine != "vllm" or deployed.gpu_counts:
            return _READING
        engine = await self._buckets.engines.get(engine_id_of(state))
        return _ALONE if engine and engine.setup.adapter_rank else _READING

    async def ask(self, state: State, candidates: int, progress: Progress, request: Callable[[], Awaitable[T]]) -> T:
        """It waits for as long as the engine is away. A request that the engine fails costs the job an attempt.

        Otherwise an example that crashes a model in production would be sent to it for ever.
        """
        name, engine_id = state.submission_id, engine_id_of(state)
        pacer = self._pacers.setdefault(engine_id, Pacer(engine_id, self.models.routing, self._buckets))
        with self.models.waking.using(name):
            while True:
                await self.wait_for(state, progress)
                try:
                    async with pacer.turn(state, candidates):
                        if pacer.is_yielding:
                            progress.waits[engine_id] = f"Going slowly, because the engine of {name} has live chats."
                        else:
                            progress.waits.pop(engine_id, None)
                        answer = await self._while_live(name, request)
                except EngineError as error:
                    require_live(await self.models.routing.state(name))
                    if not _is_away(error):
                        # The engine's own words may quote a conversation, which must not reach NATS.
                        message = f"The engine of {name} failed a request ({error.status or 'no answer'})."
                        raise TransientError(error.code, message, f"See `modelyard logs {name}`.") from None
                    progress.waits[engine_id] = f"Waiting for the engine of {name} to restart."
                    await asyncio.sleep(_POLL)
                else:
                    return answer

    async def wait_for(self, state: State, progress: Progress) -> None:
        """Until the model has a replica. If it sleeps, this wakes it."""
        name, routing = state.submission_id, self.models.routing
        # One request looks, and the others queue behind it.
        async with self._waiting.setdefault((progress, name), asyncio.Lock()):
            require_live(await routing.state(name))
            while not (endpoints := await routing.endpoints(name)).urls:
                said = await self._journal.progress(name)
                why = (
                    f" {said.detail}" if said and said.activity == "waiting" and said.worker_stage == "restore" else ""
                )
                verb = "wake" if endpoints.sleep else "restart"
                progress.waits[engine_id_of(state)] = f"Waiting for the engine of {name} to {verb}.{why}"
                if endpoints.sleep:
                    with suppress(EngineError):
                        await self.models.waking.endpoints(name, 2 * _POLL)
                else:
                    await asyncio.sleep(_POLL)
                progress.waits.pop(engine_id_of(state), None)
                require_live(await routing.state(name))

    async def _while_live(self, name: str, request: Callable[[], Awaitable[T]]) -> T:
        self._in_flight[flight := Interruptible()] = name
        try:
            return await flight.run(request())
        finally:
            del self._in_flight[flight]


def _is_away(error: EngineError) -> bool:
    """Whether no engine has worked on the request. A 404 comes from a replica that has not loaded the adapter."""
    is_unsent = error.__cause__ is None or isinstance(error.__cause__, aiohttp.ClientConnectorError)
    return (error.code in ("engine_waking", "engine_unreachable") and is_unsent) or error.status in (404, 429)
