"""Movable names for submissions. A move is one compare-and-set."""

from datetime import UTC, datetime

from pydantic import BaseModel

from modelyard.broker.buckets.bucket import Bucket
from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.submissions.events import ADMIN, Submitted, Uploaded
from modelyard.domain.submissions.ids import is_valid_id
from modelyard.domain.submissions.state import State
from modelyard.errors import SubmissionError

MAX_HISTORY = 100


class Move(BaseModel, frozen=True):
    submission_id: str
    at: datetime | None = None
    by: str | None = None
    """A key's name, or `promotion` or `rollback`. Both are null for a move made before aliases had a history."""


class Alias(BaseModel, frozen=True):
    submission_id: str
    replaced: str | None = None
    """What it named before a promotion."""
    promoted: int = 0
    """The log position of the newest submission that was promoted to it. No older one takes it over."""
    moves: list[Move] = []

    @property
    def history(self) -> list[Move]:
        """The oldest move first. The last one is to the present holder."""
        return self.moves or [Move(submission_id=name) for name in (self.replaced, self.submission_id) if name]

    @property
    def previous(self) -> str | None:
        """The holder that a rollback returns to."""
        return self.history[-2].submission_id if len(self.history) > 1 else None


def _moved(old: Alias | None, submission_id: str, by: str, promoted: int, replaced: str | None = None) -> Alias:
    moves = old.history if old else []
    if not old or old.submission_id != submission_id:
        moves = [*moves, Move(submission_id=submission_id, at=datetime.now(UTC), by=by)]
    return Alias(submission_id=submission_id, replaced=replaced, promoted=promoted, moves=moves[-MAX_HISTORY:])


class Aliases:
    def __init__(self, bucket: Bucket[Alias], events: EventLog) -> None:
        self._bucket = bucket
        self._events = events

    async def all(self) -> dict[str, Alias]:
        return await self._bucket.items()

    async def get(self, name: str) -> Alias | None:
        return await self._bucket.get(name) if is_valid_id(name) else None

    async def targets(self) -> dict[str, str]:
        return {name: row.submission_id for name, row in (await self.all()).items()}

    async def target(self, name: str) -> str | None:
        row = await self.get(name)
        return row.submission_id if row else None

    async def state(self, name: str) -> State:
        """Of the submission with this id, or else with this alias."""
        state = await self._events.state(name)
        target = None if state.exists else await self.target(name)
        return await self._events.state(target) if target else state

    async def move(self, name: str, state: State, by: str = ADMIN) -> None:
        await self._require_free(name, state)
        await self._bucket.change(name, lambda old: _moved(old, state.submission_id, by, old.promoted if old else 0))

    async def promote(self, name: str, state: State, only_from: str | None = None) -> Alias | None:
        """Moves it once, however often this is repeated, so that a move back by hand stands.

        With `only_from`, it moves only if it names that submission.
        """
        await self._require_free(name, state)
        position, by = state.history[0].sequence, "rollback" if state.require(Submitted).rollback else "promotion"

        def promote(old: Alias | None) -> Alias | None:
            if (old and old.promoted >= position) or (only_from and not (old and old.submission_id == only_from)):
                return old
            before = old.submission_id if old and old.submission_id != state.submission_id else None
            return _moved(old, state.submission_id, by, position, before)

        return await self._bucket.change(name, promote)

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
