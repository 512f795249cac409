"""The standard error of a mean whose values come in clusters, such as several verdicts on one prompt."""

import math

import numpy as np

from modelyard.statistics.arrays import Floats, Integers

FEW_CLUSTERS = 30
"""Fewer clusters give a poor variance, and one gives zero. So there clustering may only make an error larger."""


def standard_error(values: Floats, clusters: Integers) -> float | None:
    if len(values) < 2:
        return None
    residuals = values - values.mean()
    sums = np.bincount(np.unique(clusters, return_inverse=True)[1], residuals)
    variance = sums @ sums * len(sums) / max(len(sums) - 1, 1)
    if len(sums) < FEW_CLUSTERS:
        variance = max(variance, residuals @ residuals * len(values) / (len(values) - 1))
    return math.sqrt(variance) / len(values)
