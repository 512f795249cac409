"""External judges. Every call is counted in the judge's row before it is made, so no crash loses count of one."""

from datetime import UTC, date, datetime

from modelyard.broker.buckets.rows import StoredToken
from modelyard.errors import OutageError, SubmissionError


class StoredJudge(StoredToken, frozen=True):
    """`token` is the service's key, and is empty if it needs none."""

    url: str
    model: str
    max_calls: int
    """In one day, by UTC."""
    concurrency: int
    day: date | None = None
    calls: int = 0
    """On that day."""
    paused_until: float = 0
    """The service has asked for no calls before this time."""

    def calls_today(self, now: float) -> int:
        # A worker whose clock is behind must not start the count again.
        return self.calls if self.day and self.day >= _day(now) else 0

    def with_call(self, name: str, now: float) -> "StoredJudge":
        """Raises if no call may be made now."""
        if (calls := self.calls_today(now)) >= self.max_calls:
            message = f"The judge {name} has reached its cap of {self.max_calls:,} calls a day."
            hint = "Try again after midnight UTC, or have an admin add the judge again with more calls a day."
            raise SubmissionError("judge_cap_reached", message, hint)
        if self.paused_until > now:
            raise judge_unavailable(name, "it has asked for a pause", self.paused_until - now)
        return self.model_copy(update={"day": max(_day(now), self.day or date.min), "calls": calls + 1})


def judge_unavailable(name: str, cause: str, retry_after: float = 0) -> OutageError:
    hint = "An evaluation waits for it. If this lasts, check the judge's URL and its service."
    error = OutageError("judge_unavailable", f"The judge {name} is unavailable: {cause}.", hint)
    error.retry_after = retry_after
    return error


def _day(moment: float) -> date:
    return datetime.fromtimestamp(moment, UTC).date()
