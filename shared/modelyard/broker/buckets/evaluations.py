"""Evaluations. An open one is a job for the evaluator, and one that has ended never changes again."""

import asyncio
from datetime import UTC, datetime

from modelyard.broker.buckets.bucket import Bucket
from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.evaluations.evaluation import Evaluation, EvaluationProgress, EvaluationStatus
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.ids import is_valid_id


class Evaluations:
    def __init__(self, bucket: Bucket[Evaluation], events: EventLog) -> None:
        self._bucket = bucket
        self._events = events

    async def create(self, evaluation: Evaluation) -> Evaluation:
        """If its id is taken, the earlier evaluation stands and is returned. An id has the form of a submission's."""
        if not is_valid_id(evaluation.evaluation_id):
            raise ValueError(f"{evaluation.evaluation_id!r} cannot be the id of an evaluation")
        stored = await self._bucket.change(evaluation.evaluation_id, lambda old: old or evaluation) or evaluation
        if stored.is_open:
            await self._events.wake("evaluate", stored.evaluation_id)
        return stored

    async def get(self, evaluation_id: str) -> Evaluation | None:
        return await self._bucket.get(evaluation_id) if is_valid_id(evaluation_id) else None

    async def all(self) -> list[Evaluation]:
        """The newest first."""
        return sorted((await self._bucket.items()).values(), key=lambda one: one.created, reverse=True)

    async def queued(self) -> list[Evaluation]:
        """The open ones, the oldest first. They are found by the evaluator's queue, so no ended one is read."""
        rows = await asyncio.gather(*map(self.get, await self._events.woken("evaluate")))
        return sorted((row for row in rows if row and row.is_open), key=lambda row: row.created)

    async def submissions_in_use(self) -> set[str]:
        """The models and the judges of those."""
        queued = await self.queued()
        judges = {one.judge.name for one in queued if one.judge.name and one.judge.kind != "external"}
        return judges.union(*(one.models for one in queued))

    async def update(self, evaluation_id: str, **fields: object) -> Evaluation | None:
        """Changes it only while it is open."""
        if not is_valid_id(evaluation_id):
            return None
        return await self._bucket.change(
            evaluation_id, lambda old: old.model_copy(update=fields) if old and old.is_open else old
        )

    async def end(
        self, evaluation_id: str, status: EvaluationStatus, error: Problem | None = None, **fields: object
    ) -> Evaluation | None:
        """The first end stands."""

        def end(old: Evaluation | None) -> Evaluation | None:
            if not (old and old.is_open):
                return old
            progress = EvaluationProgress(done=old.progress.done, total=old.progress.total)
            ended = {"status": status, "error": error, "ended": datetime.now(UTC), "progress": progress}
            return old.model_copy(update=ended | fields)

        return await self._bucket.change(evaluation_id, end) if is_valid_id(evaluation_id) else None

    async def cancel(self, evaluation_id: str) -> Evaluation | None:
        return await self.end(evaluation_id, "cancelled")

    async def delete(self, evaluation_id: str) -> None:
        await self._bucket.delete(evaluation_id)
