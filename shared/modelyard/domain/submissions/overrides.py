"""What has been changed about a submission since it was submitted."""

from pydantic import BaseModel, Field

from modelyard.domain.problem import Problem
from modelyard.domain.submissions.events import Submitted
from modelyard.domain.submissions.submission import is_none


class Overrides(BaseModel, frozen=True):
    replicas: int | None = None
    pinned: bool = False
    alias_settled: bool = False
    """The `promote` stage is done. That stage publishes no event, and the alias may have moved since."""
    promotion_held: Problem | None = None
    """Why the `promote` stage did not move the alias."""
    evaluation_id: str | None = Field(default=None, exclude_if=is_none)
    """The latest evaluation that its promotion has waited for."""
    replaced_by: str | None = None
    kept_until: float | None = None
    """With `keep_previous`, the time at which the reaper tears down this replaced model."""


def wanted_replicas(submitted: Submitted, overrides: Overrides | None) -> int:
    """The count of the last `scale`, or else the count that it was submitted with."""
    return (overrides and overrides.replicas) or submitted.replicas
