"""Removes a submission's resources. Every step is idempotent."""

import asyncio

from modelyard.artifacts.store import Store
from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.submissions.events import ArtifactRef, Submitted
from modelyard.domain.submissions.state import StageName, State
from modelyard.errors import ModelyardError
from modelyard.runtimes.runtime import Runtime
from modelyard.workers.logs import log_of
from modelyard_reaper.buckets import Buckets

EARLIER_STAGES: tuple[StageName, ...] = ("upload", "deploy", "restore", "check", "profile", "score", "promote")


class Removal:
    def __init__(self, buckets: Buckets, runtime: Runtime, store: Store, retention: float) -> None:
        self._buckets = buckets
        self._runtime = runtime
        self._store = store
        self._retention = retention
        self._store_answered = False

    async def store(self) -> Store:
        """Probed at first use, not for readiness: freeing a GPU must not wait for the store."""
        if not self._store_answered:
            await asyncio.to_thread(self._store.probe, write=True)
            self._store_answered = True
        return self._store

    async def engines(self, submission_id: str) -> list[str]:
        await self._buckets.endpoints.delete(submission_id)
        stopped = await self._runtime.stop(submission_id)
        # Release the reservation only now: the memory is not free while the engine runs.
        await self._buckets.ledger.change(SINGLE_ROW, lambda ledger: ledger and ledger.without(submission_id))
        await self._buckets.conditions.delete(submission_id)
        return [f"engine {self._runtime.resource_name(submission_id)}"] if stopped else []

    async def everything(self, state: State) -> list[str]:
        submission_id, submitted = state.submission_id, state.get(Submitted)
        removed = await self.engines(submission_id)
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
                    elif entry.users == [submission_id] and entry.state == "ready":
                        log_of(submission_id).info(f"The artifact is kept for reuse for {self._retention / 3600:.3g} h")
                except ModelyardError as error:
                    log_of(submission_id).warning(f"The artifact is left for a later sweep. {error}")
        await self._buckets.overrides.delete(submission_id)
        for stage in EARLIER_STAGES:
            await self._buckets.claims.forget(stage, submission_id)
        return removed

    async def artifact(self, ref: ArtifactRef, *, unknown: bool = False) -> bool:
        """Delete an artifact and its cached copy, unless it is in use or within its retention."""
        if unknown:
            await self._buckets.artifacts.condemn_unknown(ref)
        entry = await self._buckets.artifacts.condemn_if_expired(ref.address, self._retention)
        if entry is None or not (entry.condemns(ref.generation) or (unknown and ref.generation > entry.generation)):
            return False
        await self._runtime.evict(ref)
        await asyncio.to_thread((await self.store()).delete, ref)
        return True
