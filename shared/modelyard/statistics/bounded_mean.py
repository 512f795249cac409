"""Gaffke's test for the mean of bounded values, and the interval that it gives.

The test adds one value that is as bad as a value can be, and weights all values at random. So a few equal values do
not look certain, as they do to a t-test, and a rare large loss that has not been seen yet is allowed for.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from modelyard.statistics.arrays import Floats

_BISECTIONS = 20
# The gamma distribution has no form without skew, but this is as near to the normal distribution as matters.
_LEAST_SKEW = 1e-3


class Sums(NamedTuple):
    """All that the test needs to know about a sample. Each array has one entry for each sample."""

    size: Floats
    values: Floats
    squares: Floats
    cubes: Floats

    @classmethod
    def of(cls, samples: Floats) -> "Sums":
        """Along the last axis. NaN is left out."""
        is_known = ~np.isnan(samples)
        values = np.where(is_known, samples, 0)
        squares = values * values
        return cls(is_known.sum(-1, np.float64), values.sum(-1), squares.sum(-1), (squares * values).sum(-1))

    def negated(self) -> "Sums":
        return Sums(self.size, -self.values, self.squares, -self.cubes)


def p_value(sums: Sums, limit: Floats | float, lowest: Floats | float) -> Floats:
    """Small if the mean is above `limit`. No value can be below `lowest`."""
    size, values, squares, cubes = sums
    worst = lowest - limit
    # The first three cumulants of the sum of (value - limit), with an exponential weight on each term.
    mean = values - size * limit + worst
    variance = np.maximum(squares - 2 * limit * values + size * limit**2 + worst**2, 1e-12)
    third = 2 * (cubes - 3 * limit * squares + 3 * limit**2 * values - size * limit**3 + worst**3)
    # The chance that this sum is negative, from the gamma distribution with the same cumulants.
    skew = np.clip(third / variance**1.5, -2, 2)
    skew = np.where(np.abs(skew) < _LEAST_SKEW, _LEAST_SKEW, skew)
    shape = 4 / skew**2
    below = special.gammainc(shape, np.maximum(shape - 2 / skew * mean / np.sqrt(variance), 0))
    return np.where(mean > 0, np.where(skew > 0, below, 1 - below), 1.0)


def interval(shares: Floats) -> tuple[Floats, Floats]:
    """The 95% interval of the mean of each row, for values from 0 to 1."""
    sums = Sums.of(np.stack([shares, 1 - shares]))
    bounds = np.zeros_like(sums.size)
    for halvings in range(1, _BISECTIONS + 1):
        higher = bounds + 0.5**halvings
        bounds = np.where(p_value(sums, higher, 0) <= 0.025, higher, bounds)
    return bounds[0], 1 - bounds[1]
