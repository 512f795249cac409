"""What has been observed for each model and example, and the paired comparisons that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from modelyard.statistics.arrays import Flags, Floats, Integers
from modelyard.statistics.bounded_mean import Sums

Measure = Literal["share", "score", "bits"]
"""A share of the win against the baseline; a scorer's score; or the bits of the reference reply, where fewer win."""
Numbers = Sequence[float | None] | Floats
# Every pair of models is compared on this many examples at a time, to limit the memory.
_CHUNK = 512


class Observed(NamedTuple):
    """One model's entries for the first examples of the dataset, in order.

    None is an example that was tried and gave nothing. An example beyond the end of `values` has not been tried yet.
    """

    values: Numbers = ()
    """With shares, those of the baseline are not read."""
    lengths: Numbers = ()
    """Of its replies, in characters."""
    sizes: Numbers = ()
    """With bits: the bytes of each reference reply."""


class Pairs(NamedTuple):
    """Row i and column j compare model i with model j, on the examples that both have."""

    leads: Sums
    """In win rate."""
    lowest: Floats
    """The lowest lead that one example can give."""
    is_higher: Flags
    """Whether i has the better mean."""


@dataclass(frozen=True)
class Table:
    """A row for each model and a column for each example. What is missing is NaN."""

    measure: Measure
    baseline: int
    values: Floats
    """Higher is better, so bits are negative."""
    weights: Floats
    tried: Integers

    @classmethod
    def of(cls, observations: Mapping[str, Observed], baseline: str, measure: Measure, total: int) -> "Table":
        place = list(observations).index(baseline)
        tried = np.array([min(len(one.values), total) for one in observations.values()])
        values = padded([one.values for one in observations.values()], int(tried.max()))
        weights = np.ones_like(values)
        if measure == "bits":
            weights = padded([one.sizes for one in observations.values()], values.shape[1])
            values = np.where(weights > 0, -values, np.nan)
        elif measure == "share":
            values[place] = 0.5
            tried[place] = tried.max() if len(tried) > 1 else total
            values[(values < 0) | (values > 1)] = np.nan
        return cls(measure, place, values, weights, tried)

    def first(self, examples: Integers) -> "Table":
        """Only the first `examples[i]` of each model i."""
        values = self.values[:, : examples.max()]
        values = np.where(np.arange(values.shape[1]) < examples[:, None], values, np.nan)
        if self.measure == "share":
            values[self.baseline, np.isnan(np.delete(values, self.baseline, 0)).all(0)] = np.nan
        return replace(self, values=values, weights=self.weights[:, : values.shape[1]])

    def counts(self) -> Integers:
        counts: Integers = (~np.isnan(self.values)).sum(1)
        return counts

    def shares(self) -> Floats:
        """Each model's share of the win against the baseline, on each example."""
        shares: Floats = 0.5 + self._leads(self.values - self.values[self.baseline])
        return shares

    def means(self, contenders: Flags) -> Floats:
        """Examples differ far more in their scores and bits than models do.

        So a model that has fewer examples than the best contender is placed by its difference from that one.
        """
        means = self._mean(self.values)
        if self.measure == "share":
            return means
        anchor = np.lexsort([np.nan_to_num(means, nan=-np.inf), self.counts(), contenders])[-1]
        placed = means[anchor] + self._mean(self.values - self.values[anchor])
        return np.where(np.isnan(placed), means, placed)

    def pairs(self, models: Integers) -> Pairs:
        sums = np.zeros((5, len(models), len(models)))
        for start in range(0, self.values.shape[1], _CHUNK):
            values = self.values[models, start : start + _CHUNK]
            differences = values[:, None] - values
            sums += [*Sums.of(self._leads(differences)), np.nansum(differences, -1)]
        is_judged = (models != self.baseline) & (self.measure == "share")
        return Pairs(Sums(*sums[:4]), np.where(is_judged[:, None] & is_judged, -1, -0.5), sums[4] > 0)

    def _leads(self, differences: Floats) -> Floats:
        """Scores and bits have no bounds, so only who won an example counts."""
        return differences if self.measure == "share" else np.sign(differences) / 2

    def _mean(self, values: Floats) -> Floats:
        weights = np.where(np.isnan(values), 0, self.weights).sum(1)
        means: Floats = np.nansum(values, 1) / np.where(weights > 0, weights, np.nan)
        return means


def padded(rows: Sequence[Numbers], width: int) -> Floats:
    table = np.full((len(rows), width), np.nan)
    for place, row in enumerate(rows):
        table[place, : len(row)] = np.array(row[:width], np.float64)
    return np.where(np.isfinite(table), table, np.nan)
