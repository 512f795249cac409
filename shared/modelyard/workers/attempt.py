"""One try at one job: read the state, claim, work while it is wanted, publish. It says what to do with the message."""

import asyncio
import random
import time
from contextlib import AsyncExitStack, suppress

from nats.aio.msg import Msg

from modelyard.broker.buckets.claims import Claims, HeldClaim
from modelyard.broker.connection import Broker, BrokerError
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.events import Event, Failed
from modelyard.errors import ModelyardError, OperatorError, TransientError, with_hint
from modelyard.settings import Settings
from modelyard.system import metrics, retry
from modelyard.system.cancellation import cancel_until_done
from modelyard.workers.health import Health
from modelyard.workers.logs import log_of
from modelyard.workers.stage import Job, NotYet, Stage

Redelivery = float | None
"""Seconds after which the message should come again; None if it is done with."""

# A job that another worker holds is looked at this often, in case that worker finishes with more left to do.
_BUSY_DELAY = 1.0
_PAUSE_DELAY = 1.0
_NEWER_WORKER_DELAY = 5.0
# Cancelled work has this long to undo what it did before it is cancelled again; the reaper removes the rest.
_TIME_TO_UNDO = 5.0


class Attempt:
    def __init__(
        self, stage: Stage, submission_id: str, broker: Broker, claims: Claims, settings: Settings, health: Health
    ) -> None:
        self._stage = stage
        self._id = submission_id
        self._broker = broker
        self._claims = claims
        self._settings = settings
        self._health = health
        self._log = log_of(submission_id)
        self._look_again = asyncio.Event()
        self._handing_back = False

    def hand_back(self) -> None:
        """Stop working, because this process is stopping, and leave the job to another at no cost."""
        self._handing_back = True
        self._look_again.set()

    async def run(self) -> Redelivery:
        """Raises ClaimLost, after which the message must be left alone."""
        state = await self._broker.events.state(self._id)
        if state.live and state.is_from_newer_release:
            return _NEWER_WORKER_DELAY
        if state.live and state.defect:
            await self._publish(state.defect)
            return None
        if not state.wants(self._stage.name):
            await self._claims.forget(self._stage.name, self._id)
            return None
        claim = await self._claims.get(self._stage.name, self._id)
        if not (claim and claim.may_be_poison):
            return await self._claim_and_run()
        # One suspect at a time, so that the one that kills workers takes no others' last attempts with it.
        if self._health.poison_job_lock.locked():
            return _BUSY_DELAY
        async with self._health.poison_job_lock:
            return await self._claim_and_run()

    async def _claim_and_run(self) -> Redelivery:
        hold = await self._claims.take(self._stage.name, self._id)
        if not isinstance(hold, HeldClaim):
            return max(min(hold, _BUSY_DELAY), 0.01)
        watch = await self._broker.client.subscribe(f"modelyard.*.{self._id}", cb=self._on_event)
        try:
            async with AsyncExitStack() as held:
                return await self._run_claimed(hold, held)
        finally:
            with suppress(BrokerError):
                await watch.unsubscribe()

    async def _run_claimed(self, hold: HeldClaim, held: AsyncExitStack) -> Redelivery:
        # Read again: the last holder may have finished between the first reading and the claim.
        state = await self._broker.events.state(self._id)
        if not state.wants(self._stage.name):
            return await self._finish(hold, None)
        claim, limit = hold.claim, self._settings.max_attempts
        if self._stage.gives_up and claim.attempts > limit and (cause := claim.last_cause):
            error = retry.exhausted(cause.code, cause.message, cause.hint, limit)
            return await self._finish(hold, self._given_up(error))
        if claim.last_cause and claim.last_cause.code == "worker_died":
            self._log.warning(f"The last worker stopped answering; {self._stage.name} starts attempt {claim.attempts}")
            metrics.RETRIES.labels(self._stage.name, claim.last_cause.code).inc()

        started = time.monotonic()
        work = asyncio.ensure_future(self._stage.run(Job(self._stage.name, state, self._broker.journal, held)))
        await self._attend(work, hold)
        outcome = "cancelled" if work.cancelled() else "error" if work.exception() else "done"
        if work.cancelled() or not isinstance(work.exception(), NotYet):
            metrics.STAGE_SECONDS.labels(self._stage.name, outcome).observe(time.monotonic() - started)
        if not work.cancelled():
            if (failure := work.exception()) is None:
                return await self._finish(hold, work.result())
            return await self._after_error(hold, failure)
        if self._handing_back:
            await hold.hand_back()
            return 0
        self._log.info(f"Stopped {self._stage.name}: it is no longer wanted")
        return await self._finish(hold, None)

    async def _attend(self, work: asyncio.Future[Event | None], hold: HeldClaim) -> None:
        """Keep the claim until the work has ended, and cancel the work once it is not wanted."""
        work.add_done_callback(lambda _: self._look_again.set())
        stopping: asyncio.Task[None] | None = None
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._settings.lease / 4):
                        await self._look_again.wait()
                self._look_again.clear()
                if work.done():
                    return
                is_wanted = not self._handing_back
                # While NATS is away nobody else can take the job either, so the work goes on.
                with suppress(BrokerError):
                    await hold.renew()
                    is_wanted = is_wanted and await self._is_wanted()
                if not is_wanted and stopping is None:
                    stopping = asyncio.create_task(cancel_until_done(work, _TIME_TO_UNDO))
        finally:
            await (stopping or cancel_until_done(work, _TIME_TO_UNDO))

    async def _is_wanted(self) -> bool:
        return (await self._broker.events.state(self._id)).wants(self._stage.name)

    async def _after_error(self, hold: HeldClaim, failure: BaseException) -> Redelivery:
        if isinstance(failure, BrokerError | NotYet):
            await hold.hand_back()
            return _PAUSE_DELAY
        error: ModelyardError = retry.as_modelyard_error(failure)
        if error.code == "internal_error":
            self._log.error(f"Unexpected error in {self._stage.name}", exc_info=failure)
        if not self._stage.needs_readiness:
            error = TransientError(error.code, error.message, error.hint)
        # A store that is going down first shows as cut connections. That must not cost the submission an attempt.
        elif isinstance(error, TransientError) and not await self._health.check() and (cause := self._health.problem):
            error = OperatorError(cause.code, cause.message, cause.hint)
        limit = self._settings.max_attempts if self._stage.gives_up else None
        match retry.decide(error, hold.claim.attempts, limit, self._settings.retry_delay, random.random(), hold.waited):
            case retry.Fail(final):
                return await self._finish(hold, self._given_up(final))
            case retry.Retry(_, delay):
                metrics.RETRIES.labels(self._stage.name, error.code).inc()
                await hold.retry_after(delay, Problem.of(error))
                await self._announce_wait(f"Attempt {hold.claim.attempts} failed; again in {delay:.0f} s. {error}")
                return delay
            case retry.Wait(outage, delay):
                await hold.wait_out(delay)
                await self._announce_wait(f"Waiting. {with_hint(outage.message, outage.hint)}")
                return delay
            case retry.Pause(fault):
                self._health.turn_unready(fault)
                await hold.hand_back()
                await self._announce_wait(f"Waiting for the operator. {with_hint(fault.message, fault.hint)}")
                return _PAUSE_DELAY

    def _given_up(self, error: ModelyardError) -> Event:
        failed = Failed.of(self._stage.name, error)
        if self._stage.instead is None:
            return failed
        self._log.warning(f"Going on without a {self._stage.name}. {with_hint(failed.message, failed.hint)}")
        return self._stage.instead(ModelyardError(failed.code, failed.message, failed.hint))

    async def _announce_wait(self, reason: str) -> None:
        job = Job(self._stage.name, await self._broker.events.state(self._id), self._broker.journal)
        last = await self._broker.journal.lines(self._id)
        if not any(line.entry == reason for line in last[-10:]):
            job.log.warning(reason)
        job.report("waiting", reason)

    async def _finish(self, hold: HeldClaim, event: Event | None) -> Redelivery:
        await hold.renew()
        if event is not None and await self._is_wanted():
            await self._publish(event)
        await hold.finish()
        return None

    async def _publish(self, event: Event) -> None:
        if isinstance(event, Failed):
            self._log.error(with_hint(event.message, event.hint), code=event.code)
        # Whoever sees the event finds the log complete.
        await self._broker.journal.flush()
        if await self._broker.events.append(self._id, event) and isinstance(event, Failed):
            metrics.FAILURES.labels(event.stage, event.code).inc()

    async def _on_event(self, _: Msg) -> None:
        self._look_again.set()
