"""Notices a full disk before a write fails on it."""

import shutil
from pathlib import Path

from modelyard.errors import OperatorError

# NATS stops JetStream at its first failed write, so a disk counts as full a little before it is.
_LEAST_FREE = 16 * 2**20


def disk_full(cause: str) -> OperatorError:
    hint = "Free space where MODELYARD_HOME is, or an uploader's MODELYARD_SCRATCH_DIR."
    return OperatorError("disk_full", f"Cannot write to disk: {cause}.", hint)


def lack_of_space(folder: Path) -> OperatorError | None:
    free = shutil.disk_usage(folder).free
    return disk_full(f"{folder} has only {free // 2**20} MiB free") if free < _LEAST_FREE else None
