"""Removes a submission's resources. Every step is idempotent."""

import asyncio

from modelyard.artifacts.store import Store
from modelyard.broker.connection import Broker
from modelyard.domain.submissions.events import ArtifactRef, Submitted, Uploaded
from modelyard.domain.submissions.state import StageName, State
from modelyard.errors import ModelyardError
from modelyard.runtimes.runtime import Runtime
from modelyard.workers.engine_removal import BeforeStop, EngineRemoval
from modelyard.workers.logs import log_of
from modelyard.workers.store_check import check_store
from modelyard_reaper.buckets import Buckets

REAPER = "reaper"
"""Who requested a teardown that no person asked for."""
EARLIER_STAGES: tuple[StageName, ...] = ("upload", "deploy", "restore", "check", "profile", "score", "promote")


class Removal:
    def __init__(self, broker: Broker, buckets: Buckets, runtime: Runtime, store: Store, retention: float) -> None:
        self._broker = broker
        self._buckets = buckets
        self._runtime = runtime
        self._engine_removal = EngineRemoval(broker, runtime)
        self._store = store
        self._retention = retention
        self._store_answered = False

    async def store(self) -> Store:
        """Probed at first use, not for readiness: freeing a GPU must not wait for the store."""
        if not self._store_answered:
            await check_store(self._store, self._broker, write=True, multipart=True)
            self._store_answered = True
        return self._store

    async def engines(self, state: State, before_stop: BeforeStop | None = None) -> list[str]:
        stopped = await self._engine_removal.leave(state, before_stop)
        return [f"engine {self._runtime.resource_name(engine_id)}" for engine_id in stopped]

    async def everything(self, state: State) -> list[str]:
        submission_id, submitted = state.submission_id, state.get(Submitted)
        removed = await self.engines(state)
        if submitted and submitted.request_id and await self._buckets.tokens.delete(submitted.request_id):
            removed.append("Hub token")
        # Search the registry, because an interrupted upload has published no address.
        for address, entry in (await self._buckets.artifacts.entries()).items():
            if submission_id in entry.users:
                await self._buckets.artifacts.leave(address, submission_id)
                ref = ArtifactRef(address=address, generation=entry.generation)
                try:
                    if await self.artifact(ref):
                        removed.append(f"artifact {self._store.uri(ref)}")
                    elif ref in await self.kept_for_rollback():
                        log_of(submission_id).info("The artifact is kept, because a rollback would need it")
                    elif entry.users == [submission_id] and entry.state == "ready":
                        log_of(submission_id).info(f"The artifact is kept for reuse for {self._retention / 3600:.3g} h")
                except ModelyardError as error:
                    log_of(submission_id).warning(f"The artifact is left for a later sweep. {error}")
        await self._buckets.overrides.delete(submission_id)
        await self._buckets.last_use.delete(submission_id)
        for stage in EARLIER_STAGES:
            await self._buckets.claims.forget(stage, submission_id)
        return removed

    async def artifact(self, ref: ArtifactRef, *, unknown: bool = False) -> bool:
        """Delete an artifact and its cached copy, unless it is in use, within its retention or kept for a rollback."""
        if ref in await self.kept_for_rollback():
            return False
        if unknown:
            await self._buckets.artifacts.condemn_unknown(ref)
        entry = await self._buckets.artifacts.condemn_if_expired(ref.address, self._retention)
        if entry is None or not (entry.condemns(ref.generation) or (unknown and ref.generation > entry.generation)):
            return False
        await self._runtime.evict(ref)
        await asyncio.to_thread((await self.store()).delete, ref)
        return True

    async def kept_for_rollback(self) -> frozenset[ArtifactRef]:
        """The artifacts of each alias's previous holder, and of the scorer that its `reward_repo` brought."""
        events, aliases = self._broker.events, await self._buckets.aliases.all()
        states = [await events.state(alias.previous) for alias in aliases.values() if alias.previous]
        scorers = [up.reward_model for state in states if (up := state.get(Uploaded)) and up.reward_model]
        states += [await events.state(name) for name in scorers]
        return frozenset(ref for state in states if (up := state.get(Uploaded)) for ref in up.artifacts)
