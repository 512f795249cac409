"""Lets an evaluation go before the measurements of its models. They would slow it, and it would spoil a profile."""

import asyncio
import time

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.evaluations import Evaluations
from modelyard.broker.connection import Broker
from modelyard.domain.submissions.events import Submitted
from modelyard.settings import Settings
from modelyard.workers.stage import Job, NotYet

_MAX_AGE = 0.5


class EvaluationsFirst:
    def __init__(self, broker: Broker, settings: Settings) -> None:
        self._evaluations = Evaluations(broker.bucket(catalog.EVALUATIONS), broker.events)
        self._journal = broker.journal
        self._has_limits = settings.min_family_friendly_score is not None or settings.max_perplexity is not None
        # Each try takes and returns a claim. Once a second for each model, that takes CPU time from the evaluation.
        self._delay = 2 * settings.reconcile_interval
        self._read_at = 0.0
        self._evaluated: set[str] = set()

    async def give_way(self, job: Job) -> None:
        """An evaluation can hold back neither the operator's limits nor the move of an alias."""
        if self._has_limits or job.state.require(Submitted).alias:
            return
        if job.submission_id in await self._being_evaluated():
            job.report("waiting", "It is measured after its evaluation.")
            raise NotYet(self._delay)

    async def _being_evaluated(self) -> set[str]:
        """None count while one of them waits for room, because an engine cannot sleep until it has been measured."""
        if time.monotonic() - self._read_at > _MAX_AGE:
            names = await self._evaluations.submissions_in_use()
            reports = filter(None, await asyncio.gather(*map(self._journal.progress, names)))
            is_crowded = any(one.activity == "waiting" and one.worker_stage in ("deploy", "restore") for one in reports)
            self._evaluated, self._read_at = set() if is_crowded else names, time.monotonic()
        return self._evaluated
