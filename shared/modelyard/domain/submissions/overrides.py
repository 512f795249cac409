"""What has been changed about a submission since it was submitted."""

from pydantic import BaseModel

from modelyard.domain.submissions.events import Submitted


class Overrides(BaseModel, frozen=True):
    replicas: int | None = None
    pinned: bool = False
    alias_settled: bool = False
    """The `promote` stage is done. That stage publishes no event, and the alias may have moved since."""


def wanted_replicas(submitted: Submitted, overrides: Overrides | None) -> int:
    """The count of the last `scale`, or else the count that it was submitted with."""
    return (overrides and overrides.replicas) or submitted.replicas
