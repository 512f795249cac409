"""What the checker does about the other users of a submission's engine: taking turns, and reusing their results."""

from functools import partial

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.claims import Claims
from modelyard.broker.buckets.distributed_locks import DistributedLocks
from modelyard.broker.buckets.engines import EngineRegistry, turn_on
from modelyard.broker.connection import Broker
from modelyard.domain.engines.engine import User
from modelyard.domain.submissions.events import Checked, Deployed, Profiled, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.inference.engine_client import GREEDY_BELOW
from modelyard.settings import Settings
from modelyard.workers.stage import Job, NotYet
from modelyard_checker.lengths import for_profile


def engine_id_of(state: State) -> str:
    return state.require(Deployed).engine_id or state.submission_id


def _load_of(uploaded: Uploaded) -> tuple[object, ...]:
    """All that a profile depends on, besides the engine."""
    params = for_profile(uploaded)
    return (
        uploaded.artifacts,
        params.max_input_tokens,
        params.max_output_tokens,
        params.best_of,
        params.temperature < GREEDY_BELOW,
    )


class Neighbours:
    def __init__(self, broker: Broker, claims: Claims, settings: Settings) -> None:
        self._events = broker.events
        self._engines = EngineRegistry(broker.bucket(catalog.ENGINES))
        self._last_use = broker.bucket(catalog.LAST_USE)
        self._locks = DistributedLocks(broker.bucket(catalog.LOCKS), settings.lease)
        self._claims = claims
        self._waiting: set[tuple[str, str]] = set()
        self._target = settings.target_latency

    async def take_turn(self, job: Job) -> None:
        """One stress check or profile at a time on an engine, so that each measures, and crashes, only itself.

        Checks go first, because chats wait for them. Only one job waits in a slot, so that other engines get the rest.
        """
        engine_id = engine_id_of(job.state)
        on_wait = partial(job.report, "waiting", "Waiting for its turn on the engine.")
        others = [user.submission_id for user in await self._users(job) if user.submission_id != job.submission_id]
        yields = job.stage == "profile" and any([await self._claims.get("check", name) for name in others])
        if yields or (job.stage, engine_id) in self._waiting:
            on_wait()
            raise NotYet
        self._waiting.add((job.stage, engine_id))
        try:
            turn = self._locks.kept(turn_on(engine_id), f"{job.stage}/{job.submission_id}", on_wait)
            await job.held.enter_async_context(turn)
        finally:
            self._waiting.remove((job.stage, engine_id))

    async def have_checked_recipe(self, job: Job) -> bool:
        """Whether the job's adapter has the recipe of another adapter that has passed its check on this engine."""
        own = job.state.require(Uploaded)
        for user in (user for user in await self._users(job) if user.adapter and own.adapter):
            state = await self._events.state(user.submission_id)
            if state.get(Checked) and state.require(Uploaded).recipe == own.recipe:
                return True
        return False

    async def profile_for(self, job: Job) -> Profiled | None:
        own = job.state.require(Uploaded)
        for user in (user for user in await self._users(job) if user.adapter == (own.adapter and own.adapter.name)):
            state = await self._events.state(user.submission_id)
            profile = state.get(Profiled)
            is_usable = profile and profile.latencies and profile.target_latency == self._target
            if profile and is_usable and _load_of(state.require(Uploaded)) == _load_of(own):
                job.log.info(
                    f"Reusing the profile of {user.submission_id}, which has the same weights, lengths and best_of"
                )
                return profile.model_copy(update={"reused": True})
        return None

    async def had_requests(self, job: Job, since: float) -> bool:
        """Whether any user of the engine has had a chat, a battle, an evaluation or a score since then."""
        names = {job.submission_id, *(user.submission_id for user in await self._users(job))}
        uses = [await self._last_use.get(name) for name in names]
        return any(use and max(use.asked_at, use.in_battle_at) > since for use in uses)

    async def _users(self, job: Job) -> list[User]:
        engine = await self._engines.get(engine_id_of(job.state))
        return engine.users if engine else []
