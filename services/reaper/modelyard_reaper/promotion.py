"""The promote stage: moves the alias to a scored submission, and with `replace` tears down the previous model."""

import time

from modelyard.broker.protection import PROTECTION_LOCK, Protector
from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.evaluations.dataset import BUNDLED
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.events import ADMIN, Scored, Submitted, TeardownRequested, Uploaded
from modelyard.domain.submissions.limits import kl_objection, unchecked_limits
from modelyard.domain.submissions.overrides import Overrides
from modelyard.errors import SubmissionError, with_hint
from modelyard.inference.draining import wait_for_routing
from modelyard.settings import Settings
from modelyard.workers.stage import Job, NotYet
from modelyard_reaper.buckets import Buckets
from modelyard_reaper.gate import Gatekeeper, Held
from modelyard_reaper.removal import REAPER


class Promotion:
    def __init__(
        self, events: EventLog, buckets: Buckets, gatekeeper: Gatekeeper, protector: Protector, settings: Settings
    ) -> None:
        self._events = events
        self._buckets = buckets
        self._gatekeeper = gatekeeper
        self._protector = protector
        self._settings = settings

    async def run(self, job: Job) -> None:
        submitted, held = job.state.require(Submitted), None
        overrides = await self._buckets.overrides.get(job.submission_id)
        if submitted.evaluate and overrides and overrides.alias_settled:
            # It must not get another chance against whatever the alias names by now.
            return
        try:
            await self._promote(job, await self._required_holder(job))
        except Held as reason:
            command = f"modelyard alias {submitted.alias} {job.submission_id}"
            held = Problem(
                code="promotion_held",
                message=f"The alias {submitted.alias} was not moved. {reason}",
                hint=f"Fix the cause and resubmit, or accept the model as it is with `{command}`.",
            )
            job.log.error(f"Alert: {with_hint(held.message, held.hint)}", code=held.code)
        await self._gatekeeper.cancel(job.submission_id)
        await self._override(job.submission_id, alias_settled=True, promotion_held=held)

    async def _required_holder(self, job: Job) -> str | None:
        """The model that the alias has to name for the move, or None for any. Raises Held or NotYet."""
        submitted = job.state.require(Submitted)
        # A rollback returns to a model that held the alias.
        if submitted.rollback:
            return None
        # The stage may run again after its own move, or after an admin has moved the alias by hand.
        if await self._buckets.aliases.target(str(submitted.alias)) == job.submission_id:
            return job.submission_id if submitted.evaluate else None
        scored, settings = job.state.require(Scored), self._settings
        unchecked = scored.unchecked or unchecked_limits(
            scored, settings.min_family_friendly_score, settings.max_perplexity
        )
        # A limit that could not be checked has not been passed.
        if job.state.require(Uploaded).kind != "scorer" and (objection := unchecked or await self._over_max_kl(job)):
            raise Held(objection)
        return await self._gatekeeper.passed_against(job, submitted.evaluate) if submitted.evaluate else None

    async def _over_max_kl(self, job: Job) -> str | None:
        """Only the admin's bundled dataset counts, so that nobody can choose an easier text. Raises NotYet."""
        earlier = await self._buckets.measurements.get(job.submission_id)
        limits = [limit for limit in (self._settings.max_kl, earlier.max_kl if earlier else None) if limit]
        if not limits:
            return None
        measurement = await self._buckets.measurements.start(job.submission_id, ADMIN, BUNDLED, is_automatic=True)
        if measurement.is_open:
            raise NotYet
        return kl_objection(measurement, min(limits))

    async def _promote(self, job: Job, only_from: str | None) -> None:
        submitted = job.state.require(Submitted)
        try:
            async with self._buckets.locks.held(PROTECTION_LOCK):
                if not (await self._events.state(job.submission_id)).live:
                    return
                alias = await self._buckets.aliases.promote(str(submitted.alias), job.state, only_from)
        except SubmissionError as error:
            if only_from:
                raise Held(error.message) from None
            job.log.warning(f"The alias was not moved. {error.message}")
            return
        if alias is None or (only_from and alias.submission_id != job.submission_id):
            # It has moved since the verdict, so the next look evaluates against its new model.
            raise NotYet
        if alias.submission_id != job.submission_id:
            job.log.warning(f"The alias was not moved. {submitted.alias} has since gone to {alias.submission_id}.")
            return
        job.log.info(f"The alias {submitted.alias} now names it")
        if submitted.replace and alias.replaced:
            await (self._keep if submitted.keep_previous else self._end)(job, alias.replaced)

    async def _keep(self, job: Job, name: str) -> None:
        seconds = job.state.require(Submitted).keep_previous or 0
        if (await self._events.state(name)).live:
            await self._override(name, replaced_by=job.submission_id, kept_until=time.time() + seconds)
            job.log.info(f"{name}, which this submission replaces, keeps running for {seconds:,.0f} s")

    async def _end(self, job: Job, name: str) -> None:
        await wait_for_routing()
        if (await self._events.state(name)).ended:
            return
        teardown = TeardownRequested(by=REAPER, reason=f"{job.submission_id} replaces it")
        if reasons := await self._protector.end(name, teardown):
            job.log.warning(f"{name} is not torn down, because it is {' and '.join(reasons)}")
        else:
            job.log.info(f"Tearing down {name}, which this submission replaces")

    async def _override(self, name: str, **fields: object) -> None:
        await self._buckets.overrides.change(name, lambda old: (old or Overrides()).model_copy(update=fields))
