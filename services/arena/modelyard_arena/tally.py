"""Counts of battle results for each pair of models. The fit needs nothing else."""

import io
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from modelyard.domain.arena.battles import Battle

Integers = NDArray[np.int64]
_COLUMNS = {"left": 0, "right": 1, "tie": 2}


@dataclass(frozen=True)
class Tally:
    names: tuple[str, ...] = ()
    pairs: Integers = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    """Positions in `names`, the lower first."""
    counts: Integers = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    """For each pair: the first's wins, the second's wins, and ties."""

    @cached_property
    def index(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    @cached_property
    def totals(self) -> Integers:
        """For each model: wins, losses and ties."""
        sides = np.concatenate([self.counts, self.counts[:, [1, 0, 2]]])
        columns = [np.bincount(self.pairs.T.ravel(), column, len(self.names)) for column in sides.T]
        return np.stack(columns, axis=1).astype(np.int64)

    def with_battles(self, battles: Iterable[Battle]) -> "Tally":
        index = dict(self.index)
        rows = [
            (index.setdefault(left, len(index)), index.setdefault(right, len(index)), _COLUMNS[winner])
            for left, right, winner in battles
        ]
        table = np.array(rows, np.int64).reshape(-1, 3)
        return self.with_counts(tuple(index), table[:, :2], np.eye(3, dtype=np.int64)[table[:, 2]])

    def with_counts(self, names: tuple[str, ...], pairs: Integers, counts: Integers) -> "Tally":
        """`names` must start with the current names. A pair may be in either order, and may repeat."""
        counts = np.where((pairs[:, 0] > pairs[:, 1])[:, None], counts[:, [1, 0, 2]], counts)
        pairs, counts = np.concatenate([self.pairs, np.sort(pairs, axis=1)]), np.concatenate([self.counts, counts])
        keys, places = np.unique(pairs[:, 0] << 32 | pairs[:, 1], return_inverse=True)
        sums = np.stack([np.bincount(places, column, len(keys)) for column in counts.T], axis=1)
        return Tally(names, np.stack([keys >> 32, keys & 0xFFFFFFFF], axis=1), sums.astype(np.int64))

    def packed(self) -> bytes:
        file, names = io.BytesIO(), np.frombuffer(json.dumps(self.names).encode(), np.uint8)
        np.savez_compressed(file, names=names, pairs=self.pairs, counts=self.counts)
        return file.getvalue()

    @classmethod
    def unpacked(cls, data: bytes) -> "Tally":
        with np.load(io.BytesIO(data), allow_pickle=False) as file:
            return cls(tuple(json.loads(file["names"].tobytes())), file["pairs"], file["counts"])
