"""What the gateway asks the arena when an admin wants models retired, and the reply."""

from pydantic import BaseModel

RETIRE_SUBJECT = "modelyard_retire"


class RetireRequest(BaseModel, frozen=True, extra="forbid"):
    dry_run: bool = False


class Retirement(BaseModel, frozen=True):
    submission_id: str
    reason: str
    spared_as: str | None = None
    """Why it stays nonetheless."""
