"""The promote stage: moves the alias to a scored submission, and with `replace` tears down the previous model."""

import asyncio

from modelyard.broker.projection.database import Projection
from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.submissions.events import Submitted, TeardownRequested
from modelyard.domain.submissions.overrides import Overrides
from modelyard.domain.submissions.protection import Protections
from modelyard.errors import SubmissionError
from modelyard.settings import Settings
from modelyard.workers.stage import Job
from modelyard_reaper.buckets import Buckets

# Time for the old model to finish the chats that it is still answering.
_LONGEST_HANDOVER = 10


class Promotion:
    def __init__(self, events: EventLog, buckets: Buckets, projection: Projection, settings: Settings) -> None:
        self._events = events
        self._buckets = buckets
        self._projection = projection
        self._settings = settings

    async def run(self, job: Job) -> None:
        await self._promote(job)
        await self._buckets.overrides.change(
            job.submission_id, lambda old: (old or Overrides()).model_copy(update={"alias_settled": True})
        )

    async def _promote(self, job: Job) -> None:
        submitted = job.state.require(Submitted)
        try:
            alias = await self._buckets.aliases.promote(str(submitted.alias), job.state)
        except SubmissionError as error:
            job.log.warning(f"The alias was not moved. {error.message}")
            return
        if alias.submission_id != job.submission_id:
            job.log.warning(f"The alias was not moved. {submitted.alias} has since gone to {alias.submission_id}.")
            return
        job.log.info(f"The alias {submitted.alias} now names it")
        if submitted.replace and alias.replaced:
            await asyncio.sleep(min(self._settings.deactivation_grace, _LONGEST_HANDOVER))
            await self._end(job, alias.replaced)

    async def _end(self, job: Job, name: str) -> None:
        old, aliases = await self._events.state(name), await self._buckets.aliases.targets()
        overrides = await self._buckets.overrides.get(name)
        await self._projection.catch_up()
        pinned = [name] if overrides and overrides.pinned else []
        protections = Protections(pinned, aliases, self._projection.live(), self._settings.operators_scorers)
        if reasons := protections.of(old):
            job.log.warning(f"{name} is not torn down, because it is {' and '.join(reasons)}")
        elif not old.ended:
            job.log.info(f"Tearing down {name}, which this submission replaces")
            await self._events.append(name, TeardownRequested(by="reaper", reason=f"{job.submission_id} replaces it"))
