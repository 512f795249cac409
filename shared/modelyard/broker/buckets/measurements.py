"""Each submission's measurement of fidelity. An open one is a job for the evaluator."""

import asyncio
from datetime import UTC, datetime

from modelyard.broker.buckets.bucket import Bucket
from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.evaluations.evaluation import EvaluationProgress, EvaluationStatus
from modelyard.domain.evaluations.fidelity import Measurement


class Measurements:
    def __init__(self, bucket: Bucket[Measurement], events: EventLog) -> None:
        self._bucket = bucket
        self._events = events
        self.get = bucket.get

    async def start(
        self, submission_id: str, developer_uid: str, dataset: str, *, is_automatic: bool = False
    ) -> Measurement:
        """An open measurement stands, and is returned. An automatic one is not repeated on the same dataset."""
        new = Measurement(
            submission_id=submission_id,
            dataset=dataset,
            developer_uid=developer_uid,
            created=datetime.now(UTC),
            is_automatic=is_automatic,
        )

        def start(old: Measurement | None) -> Measurement:
            if old and (old.developer_uid, old.dataset) == (developer_uid, dataset) and is_automatic:
                return old.model_copy(update={"is_automatic": True}) if old.is_open else old
            if old is None or old.is_open:
                return old or new
            return new.model_copy(update={"fidelity": old.fidelity, "max_kl": old.max_kl})

        stored = await self._bucket.change(submission_id, start) or new
        if stored.is_open:
            await self._events.wake("fidelity", submission_id)
        return stored

    async def note_limit(self, submission_id: str, max_kl: float) -> None:
        await self._bucket.change(submission_id, lambda old: old and old.model_copy(update={"max_kl": max_kl}))

    async def copy(self, earlier_id: str, submission_id: str) -> None:
        """For a submission that serves the same weights in the same way."""
        if (earlier := await self.get(earlier_id)) and earlier.status == "done":
            copied = earlier.model_copy(update={"submission_id": submission_id})
            await self._bucket.change(submission_id, lambda old: old or copied)

    async def all(self) -> list[Measurement]:
        return list((await self._bucket.items()).values())

    async def queued(self) -> list[Measurement]:
        """The open ones, the oldest first. They are found by the evaluator's queue, so no ended one is read."""
        rows = await asyncio.gather(*map(self.get, await self._events.woken("fidelity")))
        return sorted((row for row in rows if row and row.is_open), key=lambda row: row.created)

    async def update(self, measurement: Measurement, **fields: object) -> None:
        """Changes it only while it is open, and never changes a later measurement of the same submission."""

        def update(old: Measurement | None) -> Measurement | None:
            is_same = old and old.is_open and old.created == measurement.created
            return old.model_copy(update=fields) if old and is_same else old

        await self._bucket.change(measurement.submission_id, update)

    async def end(self, measurement: Measurement, status: EvaluationStatus, **fields: object) -> None:
        """The first end stands."""
        await self.update(measurement, status=status, progress=EvaluationProgress(), **fields)
