"""Movable names for submissions. A move is one compare-and-set."""

from pydantic import BaseModel

from modelyard.broker.buckets.bucket import Bucket
from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.ids import is_valid_id
from modelyard.domain.submissions.state import State
from modelyard.errors import SubmissionError


class Alias(BaseModel, frozen=True):
    submission_id: str
    replaced: str | None = None
    """What it named before a promotion."""
    promoted: int = 0
    """The log position of the newest submission that was promoted to it. No older one takes it over."""


class Aliases:
    def __init__(self, bucket: Bucket[Alias], events: EventLog) -> None:
        self._bucket = bucket
        self._events = events

    async def targets(self) -> dict[str, str]:
        return {name: row.submission_id for name, row in (await self._bucket.items()).items()}

    async def target(self, name: str) -> str | None:
        row = await self._bucket.get(name) if is_valid_id(name) else None
        return row.submission_id if row else None

    async def state(self, name: str) -> State:
        """Of the submission with this id, or else with this alias."""
        state = await self._events.state(name)
        target = None if state.exists else await self.target(name)
        return await self._events.state(target) if target else state

    async def move(self, name: str, state: State) -> None:
        await self._require_free(name, state)
        await self._bucket.change(
            name, lambda old: Alias(submission_id=state.submission_id, promoted=old.promoted if old else 0)
        )

    async def promote(self, name: str, state: State) -> Alias:
        """Moves it once, however often this is repeated, so that a move back by hand stands."""
        await self._require_free(name, state)
        position = state.history[0].sequence

        def promote(old: Alias | None) -> Alias:
            if old and old.promoted >= position:
                return old
            before = old.submission_id if old and old.submission_id != state.submission_id else None
            return Alias(submission_id=state.submission_id, replaced=before, promoted=position)

        row = await self._bucket.change(name, promote)
        assert row is not None
        return row

    async def remove(self, name: str) -> bool:
        return await self._bucket.delete(name)

    async def _require_free(self, name: str, state: State) -> None:
        holder = await self.state(name)
        if holder.exists and holder.submission_id == name:
            raise SubmissionError("alias_taken", f"{name} is a submission's id.", "Choose another name.")
        old, new = holder.get(Uploaded), state.require(Uploaded)
        if holder.live and old and old.kind != new.kind:
            message = f"{name} names a {old.kind} model, and its users could not use a {new.kind} model."
            raise SubmissionError("alias_taken", message, "Choose another name, or remove the alias first.")
