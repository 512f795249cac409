"""Who uses each artifact. One row per address, so that reuse and deletion cannot both win.

An uploader joins before it trusts a manifest. The reaper marks a generation `deleting` only while it has no user, and
whoever joins after that gets the next generation.
"""

import time
from typing import Literal

from pydantic import BaseModel

from modelyard.broker.buckets.bucket import Bucket
from modelyard.domain.submissions.events import ArtifactRef


class ArtifactEntry(BaseModel, frozen=True):
    generation: int
    state: Literal["building", "ready", "deleting"]
    users: list[str]
    builder: str | None = None
    """The user whose upload writes the files. The others wait for as long as its claim is held."""
    idle_since: float | None = None

    def is_expired(self, retention: float, now: float) -> bool:
        """Unused, and either half built or past its retention."""
        if self.users or self.state == "deleting":
            return False
        return self.state == "building" or now >= (self.idle_since or 0) + retention

    def condemns(self, generation: int) -> bool:
        """Whether that generation's files may go. Once true, it stays true."""
        return generation < self.generation or (generation == self.generation and self.state == "deleting")


class ArtifactRegistry:
    def __init__(self, bucket: Bucket[ArtifactEntry]) -> None:
        self._bucket = bucket

    async def get(self, address: str) -> ArtifactEntry | None:
        return await self._bucket.get(address)

    async def entries(self) -> dict[str, ArtifactEntry]:
        return await self._bucket.items()

    async def join(self, address: str, submission_id: str) -> ArtifactEntry:
        """Become a user, and the builder too if there is nothing to reuse. Safe to repeat."""

        def join(old: ArtifactEntry | None) -> ArtifactEntry:
            if old is None or old.state == "deleting":
                generation = old.generation + 1 if old else 1
                return ArtifactEntry(
                    generation=generation, state="building", users=[submission_id], builder=submission_id
                )
            return old.model_copy(update={"users": sorted({*old.users, submission_id}), "idle_since": None})

        entry = await self._bucket.change(address, join)
        assert entry is not None
        return entry

    async def take_over(self, address: str, submission_id: str, seen: ArtifactEntry) -> bool:
        """Become the builder in place of the one in `seen`: it has stopped, or its manifest has gone missing."""

        def take_over(old: ArtifactEntry | None) -> ArtifactEntry | None:
            if old is None or submission_id not in old.users:
                return old
            if (old.generation, old.state, old.builder) != (seen.generation, seen.state, seen.builder):
                return old
            return old.model_copy(update={"state": "building", "builder": submission_id})

        entry = await self._bucket.change(address, take_over)
        return entry is not None and entry.state == "building" and entry.builder == submission_id

    async def mark_ready(self, ref: ArtifactRef) -> None:
        """Once the manifest is written."""

        def mark(old: ArtifactEntry | None) -> ArtifactEntry | None:
            if old is None or old.generation != ref.generation or old.state != "building":
                return old
            return old.model_copy(update={"state": "ready"})

        await self._bucket.change(ref.address, mark)

    async def leave(self, address: str, submission_id: str) -> None:
        def leave(old: ArtifactEntry | None) -> ArtifactEntry | None:
            if old is None or submission_id not in old.users:
                return old
            users = [user for user in old.users if user != submission_id]
            return old.model_copy(update={"users": users, "idle_since": None if users else time.time()})

        await self._bucket.change(address, leave)

    async def condemn_if_expired(self, address: str, retention: float) -> ArtifactEntry | None:
        def condemn(old: ArtifactEntry | None) -> ArtifactEntry | None:
            if old is None or not old.is_expired(retention, time.time()):
                return old
            return old.model_copy(update={"state": "deleting", "idle_since": time.time()})

        return await self._bucket.change(address, condemn)

    async def condemn_unknown(self, ref: ArtifactRef) -> None:
        """For files that no row accounts for: whoever joins from now on builds beside them."""
        condemned = ArtifactEntry(generation=ref.generation, state="deleting", users=[], idle_since=time.time())
        await self._bucket.change(ref.address, lambda old: old or condemned)

    async def forget(self, address: str, seen: ArtifactEntry) -> None:
        """Drop the row of a deleted artifact, unless it has changed since."""
        await self._bucket.change(address, lambda old: None if old == seen else old)
