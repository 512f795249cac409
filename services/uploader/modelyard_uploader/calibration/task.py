"""The task that the service gives a child process for one calibration."""

from dataclasses import dataclass
from pathlib import Path

from modelyard_uploader.planning.calibration import Tuning
from modelyard_uploader.planning.layout import ShardLayout
from modelyard_uploader.planning.schemes import Scheme


@dataclass(frozen=True)
class CalibrationTask:
    folder: Path
    """It holds the model, unquantized, in shards with the names that the artifact's have."""
    layouts: list[ShardLayout]
    scheme: Scheme
    tuning: Tuning
    rows: list[list[int]]
    seed: int
    device: str
    """A GPU's UUID, or `cpu`."""
    threads: int


@dataclass(frozen=True)
class Outcome:
    device: str
    rounded: int
    """The matrices that the method did not reach or could not handle, which are rounded to the nearest value."""


def quantized_file(folder: Path, layout: ShardLayout) -> Path:
    """Where a calibration leaves the tensors that take the place of a shard's matrices."""
    return folder / f"{layout.name}.quantized"
