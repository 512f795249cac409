"""What the checker does about the other users of a submission's engine: taking turns, and reusing their profiles."""

from functools import partial

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.distributed_locks import DistributedLocks
from modelyard.broker.buckets.engines import EngineRegistry, turn_on
from modelyard.broker.connection import Broker
from modelyard.domain.submissions.events import Deployed, Profiled, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.inference.engine_client import GREEDY_BELOW
from modelyard.settings import Settings
from modelyard.workers.stage import Job


def engine_id_of(state: State) -> str:
    return state.require(Deployed).engine_id or state.submission_id


def _load_of(uploaded: Uploaded) -> tuple[object, ...]:
    """All that a profile depends on, besides the engine."""
    params = uploaded.generation_params
    return (
        uploaded.artifacts,
        params.max_input_tokens,
        params.max_output_tokens,
        params.best_of,
        params.temperature < GREEDY_BELOW,
    )


class Neighbours:
    def __init__(self, broker: Broker, settings: Settings) -> None:
        self._events = broker.events
        self._engines = EngineRegistry(broker.bucket(catalog.ENGINES))
        self._last_use = broker.bucket(catalog.LAST_USE)
        self._locks = DistributedLocks(broker.bucket(catalog.LOCKS), settings.lease)
        self._target = settings.target_latency

    async def take_turn(self, job: Job) -> None:
        """One stress check or profile at a time on an engine, so that each measures, and crashes, only itself."""
        on_wait = partial(job.report, "waiting", "Waiting for its turn on the engine.")
        await job.held.enter_async_context(
            self._locks.kept(turn_on(engine_id_of(job.state)), f"{job.stage}/{job.submission_id}", on_wait)
        )

    async def profile_for(self, job: Job) -> Profiled | None:
        own = _load_of(job.state.require(Uploaded))
        for name in await self._users(job):
            state = await self._events.state(name)
            profile, uploaded = state.get(Profiled), state.get(Uploaded)
            if (
                profile
                and profile.latencies
                and profile.target_latency == self._target
                and uploaded
                and _load_of(uploaded) == own
            ):
                job.log.info(f"Reusing the profile of {name}, which has the same engine, weights, lengths and best_of")
                return profile.model_copy(update={"reused": True})
        return None

    async def had_requests(self, job: Job, since: float) -> bool:
        """Whether any user of the engine has had a chat, a battle or a score since then."""
        uses = [await self._last_use.get(name) for name in await self._users(job)]
        return any(use and max(use.at, use.in_battle_at) > since for use in uses)

    async def _users(self, job: Job) -> list[str]:
        engine = await self._engines.get(engine_id_of(job.state))
        return engine.user_ids if engine else [job.submission_id]
