"""Who works on a stage of a submission or on an evaluation, and how often it has been tried.

A delivery cannot say that: a stalled worker's late ack or nak acts on a job that another now holds, and every nak
raises the delivery count. Times are wall-clock, so a skewed clock can delay a job or have it taken over early; the
old holder then finds out when it renews.
"""

import uuid
from collections.abc import Callable
from typing import cast

from pydantic import BaseModel

from modelyard.broker.buckets.bucket import Bucket
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.state import StageName
from modelyard.system import clock

_WORKER_DIED = Problem(
    code="worker_died",
    message="The worker died or stalled in the middle of this stage.",
    hint="See the service's own log; running out of memory is the usual cause.",
)


class Claim(BaseModel, frozen=True):
    holder: str | None
    until: float
    """Nobody else takes it before then: the end of the holder's lease, or of the pause before a retry."""
    attempts: int
    last_cause: Problem | None = None
    deaths: int = 0
    """Of workers that held it, not counting the present holder."""
    outage_began: float | None = None

    @property
    def is_held(self) -> bool:
        return self.holder is not None and self.until > clock.now()

    @property
    def may_be_poison(self) -> bool:
        """Whoever takes it follows two workers that died with it, so it may be what kills them.

        The holder counts even while its lease lasts, since that may end between reading the claim and taking it.
        """
        return self.deaths + (self.holder is not None) >= 2


class ClaimLost(Exception):
    """Another worker has taken the job over."""


class Claims:
    def __init__(self, bucket: Bucket[Claim], lease: float) -> None:
        self._bucket = bucket
        self._lease = lease

    async def get(self, stage: StageName, job: str) -> Claim | None:
        return await self._bucket.get(f"{stage}/{job}")

    async def is_held(self, stage: StageName, job: str) -> bool:
        claim = await self.get(stage, job)
        return claim is not None and claim.is_held

    async def all(self) -> dict[tuple[StageName, str], Claim]:
        """By stage, and the id of the submission or the evaluation."""
        rows = ((key.partition("/"), claim) for key, claim in (await self._bucket.items()).items())
        return {(cast(StageName, stage), job): claim for (stage, _, job), claim in rows}

    async def take(self, stage: StageName, job: str) -> "HeldClaim | float":
        """The claim, or the seconds until it can be had."""
        key, holder = f"{stage}/{job}", uuid.uuid4().hex

        def take(old: Claim | None) -> Claim:
            now = clock.now()
            if old is None:
                return Claim(holder=holder, until=now + self._lease, attempts=1)
            if old.until > now:
                return old
            cause = _WORKER_DIED if old.holder else old.last_cause
            counts = {"attempts": old.attempts + 1, "deaths": old.deaths + bool(old.holder)}
            return old.model_copy(update={"holder": holder, "until": now + self._lease, "last_cause": cause, **counts})

        claim = await self._bucket.change(key, take)
        assert claim is not None
        return HeldClaim(self._bucket, key, claim, self._lease) if claim.holder == holder else claim.until - clock.now()

    async def forget(self, stage: StageName, job: str) -> None:
        """Drop the claim of a stage that is no longer due, unless someone still holds it."""
        await self._bucket.change(f"{stage}/{job}", lambda old: old if old and old.is_held else None)


class HeldClaim:
    """A claim in its holder's hands. Each method raises ClaimLost if it has passed to another."""

    def __init__(self, bucket: Bucket[Claim], key: str, claim: Claim, lease: float) -> None:
        self._bucket = bucket
        self._key = key
        self._lease = lease
        self.claim = claim

    async def renew(self) -> None:
        await self._change(lambda: self.claim.model_copy(update={"until": clock.now() + self._lease}))

    async def finish(self) -> None:
        await self._change(lambda: None)

    @property
    def waited(self) -> float:
        """Seconds since the job first ran into the outage that it is waiting out."""
        return clock.now() - self.claim.outage_began if self.claim.outage_began else 0

    async def retry_after(self, seconds: float, cause: Problem) -> None:
        await self._release(until=clock.now() + seconds, last_cause=cause, outage_began=None)

    async def wait_out(self, seconds: float) -> None:
        """Let go for a while because of an outage, without using up an attempt."""
        began = self.claim.outage_began or clock.now()
        await self._release(until=clock.now() + seconds, attempts=self.claim.attempts - 1, outage_began=began)

    async def hand_back(self) -> None:
        """Let go without using up an attempt."""
        await self._release(until=0, attempts=self.claim.attempts - 1)

    async def _release(self, **fields: object) -> None:
        await self._change(lambda: self.claim.model_copy(update={"holder": None, **fields}))

    async def _change(self, new: Callable[[], Claim | None]) -> None:
        def if_still_ours(old: Claim | None) -> Claim | None:
            if old is None or old.holder != self.claim.holder:
                raise ClaimLost(self._key)
            return new()

        await self._bucket.change(self._key, if_still_ours)
