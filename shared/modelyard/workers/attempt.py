"""One try at one job: read its target, claim, work while it is wanted, record. It says what to do with the message."""

import asyncio
import random
import time
from contextlib import AsyncExitStack, suppress
from typing import Any

from nats.aio.msg import Msg

from modelyard.broker.buckets.claims import Claims, HeldClaim
from modelyard.broker.connection import Broker, BrokerError
from modelyard.domain.problem import Problem
from modelyard.errors import ModelyardError, OperatorError, TransientError, with_hint
from modelyard.settings import Settings
from modelyard.system import metrics, retry
from modelyard.system.cancellation import cancel_until_done
from modelyard.workers.health import Health
from modelyard.workers.stage import NotYet
from modelyard.workers.target import AnyStage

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
        self, stage: AnyStage, key: str, broker: Broker, claims: Claims, settings: Settings, health: Health
    ) -> None:
        self._stage = stage
        self._id = key
        self._target = stage.target(broker, key)
        self._broker = broker
        self._claims = claims
        self._settings = settings
        self._health = health
        self.log = self._target.log
        self._look_again = asyncio.Event()
        self._handing_back = False

    def hand_back(self) -> None:
        """Stop working, because this process is stopping, and leave the job to another at no cost."""
        self._handing_back = True
        self._look_again.set()

    async def run(self) -> Redelivery:
        """Raises ClaimLost, after which the message must be left alone."""
        need = await self._target.need()
        if need == "for_a_newer_worker":
            return _NEWER_WORKER_DELAY
        if need == "over":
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
        watch = await self._broker.client.subscribe(self._target.changes, cb=self._on_change)
        try:
            async with AsyncExitStack() as held:
                return await self._run_claimed(hold, held)
        finally:
            with suppress(BrokerError):
                await watch.unsubscribe()

    async def _run_claimed(self, hold: HeldClaim, held: AsyncExitStack) -> Redelivery:
        # Read again: the last holder may have finished between the first reading and the claim.
        if not await self._target.is_wanted():
            return await self._finish(hold, None)
        claim, limit = hold.claim, self._settings.max_attempts
        if self._stage.gives_up and claim.attempts > limit and (cause := claim.last_cause):
            error = retry.exhausted(cause.code, cause.message, cause.hint, limit)
            return await self._finish(hold, self._target.given_up(error))
        if claim.last_cause and claim.last_cause.code == "worker_died":
            self.log.warning(f"The last worker stopped answering; {self._stage.name} starts attempt {claim.attempts}")
            metrics.RETRIES.labels(self._stage.name, claim.last_cause.code).inc()

        started = time.monotonic()
        work = asyncio.ensure_future(self._target.run(held))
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
        self.log.info(f"Stopped {self._stage.name}: it is no longer wanted")
        return await self._finish(hold, None)

    async def _attend(self, work: asyncio.Future[Any], hold: HeldClaim) -> None:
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
                    is_wanted = is_wanted and await self._target.is_wanted()
                if not is_wanted and stopping is None:
                    stopping = asyncio.create_task(cancel_until_done(work, _TIME_TO_UNDO))
        finally:
            await (stopping or cancel_until_done(work, _TIME_TO_UNDO))

    async def _after_error(self, hold: HeldClaim, failure: BaseException) -> Redelivery:
        if isinstance(failure, BrokerError | NotYet):
            await hold.hand_back()
            return failure.delay if isinstance(failure, NotYet) else _PAUSE_DELAY
        error: ModelyardError = retry.as_modelyard_error(failure)
        if error.code == "internal_error":
            self.log.error(f"Unexpected error in {self._stage.name}", exc_info=failure)
        if not self._stage.needs_readiness:
            error = TransientError(error.code, error.message, error.hint)
        # A store that is going down first shows as cut connections. That must not cost the job an attempt.
        elif isinstance(error, TransientError) and not await self._health.check() and (cause := self._health.problem):
            error = OperatorError(cause.code, cause.message, cause.hint)
        limit = self._settings.max_attempts if self._stage.gives_up else None
        match retry.decide(error, hold.claim.attempts, limit, self._settings.retry_delay, random.random(), hold.waited):
            case retry.Fail(final):
                return await self._finish(hold, self._target.given_up(final))
            case retry.Retry(_, delay):
                metrics.RETRIES.labels(self._stage.name, error.code).inc()
                await hold.retry_after(delay, Problem.of(error))
                reason = f"Attempt {hold.claim.attempts} failed; again in {delay:.0f} s. {error}"
                await self._target.announce_wait(reason)
                return delay
            case retry.Wait(outage, delay):
                await hold.wait_out(delay)
                await self._target.announce_wait(f"Waiting. {with_hint(outage.message, outage.hint)}")
                return delay
            case retry.Pause(fault):
                self._health.turn_unready(fault)
                await hold.hand_back()
                await self._target.announce_wait(f"Waiting for the operator. {with_hint(fault.message, fault.hint)}")
                return _PAUSE_DELAY

    async def _finish(self, hold: HeldClaim, outcome: object) -> Redelivery:
        await hold.renew()
        if outcome is not None and await self._target.is_wanted():
            await self._target.record(outcome)
        await hold.finish()
        return None

    async def _on_change(self, _: Msg) -> None:
        self._look_again.set()
