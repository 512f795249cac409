"""The interval of a proportion. It needs no NumPy, so the gateway can use it."""

import math


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """At 95%. Unlike the standard error, its width is not zero for a share of 0 or 1."""
    weight = 1.96**2 / count
    middle, half = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max((middle - half) / (1 + weight), 0), min((middle + half) / (1 + weight), 1)
