"""What has been changed about a submission since it was submitted."""

from pydantic import BaseModel


class Overrides(BaseModel, frozen=True):
    """What has been asked of a submission since it was made."""

    replicas: int | None = None
    pinned: bool = False
    alias_settled: bool = False
    """Its `promote` stage is over. That leaves no event, and the alias may have been moved or removed since."""
