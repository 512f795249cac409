"""What the gateway asks the reaper when an admin wants a sweep, and what it hears back."""

from typing import Literal

from pydantic import BaseModel

SWEEP_SUBJECT = "modelyard_sweep"

ChoreKind = Literal[
    "clean_up",
    "request_teardown",
    "wake",
    "delete_artifact",
    "forget_artifact",
    "abort_upload",
    "evict",
    "drop_token",
    "drop_claim",
]


class SweepRequest(BaseModel, frozen=True):
    dry_run: bool = False
    remove_unknown: bool = False


class Chore(BaseModel, frozen=True):
    kind: ChoreKind
    target: str
    reason: str


class SweepReport(BaseModel, frozen=True):
    chores: list[Chore]
    """What was done, or in a dry run would be."""
    unknown: list[Chore]
    """What the log does not account for. It is removed only when an admin says so."""
    problems: list[str]
