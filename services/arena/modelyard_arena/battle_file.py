"""The leaderboard of a file, whose battles may have shares, groups and lengths. The arena's own have none. Pure."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from modelyard.parsing.battles import BattleRow
from modelyard.statistics.clusters import FEW_CLUSTERS, standard_error
from modelyard.statistics.length_control import length_controlled
from modelyard_arena.bradley_terry import Fit, Outcomes
from modelyard_arena.standings import Anchor, standings_of
from modelyard_arena.tally import Tally


class BattleFile:
    def __init__(self, rows: Iterable[BattleRow]) -> None:
        """`rows` must have been read with their details."""
        names: dict[str, int] = {}
        clusters: dict[str | int, int] = {}
        table = [
            (
                names.setdefault(battle.left, len(names)),
                names.setdefault(battle.right, len(names)),
                # A battle without a group is a cluster of its own.
                clusters.setdefault(details.group or number, len(clusters)),
                number,
                details.share,
                details.extra_length,
            )
            for number, _, battle, _, details in rows
            if battle and details
        ]
        columns = np.array(table, np.float64).reshape(-1, 6).T
        self._left, self._right, self._clusters, self._numbers = columns[:4].astype(np.int64)
        self._shares, self._extra_lengths = columns[4:]
        results = np.stack([self._shares > 0.5, self._shares < 0.5, self._shares == 0.5], axis=1).astype(np.int64)
        self.tally = Tally().with_counts(tuple(names), np.stack([self._left, self._right], axis=1), results)

    def warnings(self) -> Iterator[str]:
        clusters = self._clusters.max() + 1
        if clusters < min(FEW_CLUSTERS, len(self._clusters)):
            yield f"with fewer than {FEW_CLUSTERS} groups (it has {clusters}), the intervals may be too narrow."
        unmeasured = self._numbers[np.isnan(self._extra_lengths)]
        if 0 < len(unmeasured) < len(self._numbers):
            yield (
                f"the length-controlled rates leave out row {unmeasured[0]} and every other row whose left_length or "
                f"right_length is not a whole number ({len(unmeasured):,} in all)."
            )

    def board(self, anchor: Anchor) -> dict[str, dict[str, Any]]:
        """The fields of each model, the best first."""
        standings = standings_of(Fit(self.tally, self._outcomes()), anchor)
        rates = dict(zip(self.tally.names, self._rates(), strict=True))
        return {name: standing.as_fields() | rates[name] for name, standing in standings.items()}

    def _outcomes(self) -> Outcomes:
        first, second = np.minimum(self._left, self._right), np.maximum(self._left, self._right)
        pairs = np.searchsorted(self.tally.pairs[:, 0] << 32 | self.tally.pairs[:, 1], first << 32 | second)
        return Outcomes(pairs, np.where(self._left == first, self._shares, 1 - self._shares), self._clusters)

    def _rates(self) -> Iterator[dict[str, float | None]]:
        models = np.concatenate([self._left, self._right])
        shares, clusters = np.concatenate([self._shares, 1 - self._shares]), np.tile(self._clusters, 2)
        extra_lengths = np.concatenate([self._extra_lengths, -self._extra_lengths])
        for own in np.split(np.argsort(models, kind="stable"), np.cumsum(np.bincount(models))[:-1]):
            yield {
                "win_ratio": float(shares[own].mean()),
                "win_ratio_standard_error": standard_error(shares[own], clusters[own]),
                "length_controlled_win_rate": length_controlled(shares[own], extra_lengths[own]),
            }
