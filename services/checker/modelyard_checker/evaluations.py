"""Lets an evaluation go before the measurements of its models. They would slow it, and it would spoil a profile."""

import time

from modelyard.broker.buckets import catalog
from modelyard.broker.connection import Broker
from modelyard.domain.submissions.events import Submitted
from modelyard.settings import Settings
from modelyard.workers.stage import Job, NotYet

_MAX_AGE = 0.5


class EvaluationsFirst:
    def __init__(self, broker: Broker, settings: Settings) -> None:
        self._bucket = broker.bucket(catalog.EVALUATIONS)
        self._has_limits = settings.min_family_friendly_score is not None or settings.max_perplexity is not None
        self._version: object = None
        self._read_at = 0.0
        self._evaluated: set[str | None] = set()

    async def give_way(self, job: Job) -> None:
        """An evaluation can hold back neither the operator's limits nor the move of an alias."""
        if self._has_limits or job.state.require(Submitted).alias:
            return
        if job.submission_id in await self._being_evaluated():
            job.report("waiting", "It is measured after its evaluation.")
            raise NotYet

    async def _being_evaluated(self) -> set[str | None]:
        """Every waiting job asks each second, so the rows are read only when they have changed."""
        if time.monotonic() - self._read_at > _MAX_AGE and (version := await self._bucket.version()) != self._version:
            under_way = [one for one in (await self._bucket.items()).values() if one.is_open]
            self._evaluated = {name for one in under_way for name in (*one.models, one.judge.name)}
            self._version, self._read_at = version, time.monotonic()
        return self._evaluated
