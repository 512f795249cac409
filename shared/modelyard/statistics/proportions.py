"""The interval of a proportion. It needs no NumPy, so the gateway can use it."""

import math


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """At 95%. Unlike the standard error, its width is not zero for a share of 0 or 1."""
    weight = 1.96**2 / count
    middle, half = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max((middle - half) / (1 + weight), 0), min((middle + half) / (1 + weight), 1)


def score_interval(score: float | None, error: float | None, replies: int | None) -> list[float] | None:
    """Of a family-friendly score with its standard error. Wilson's, because the error of a perfect score is zero."""
    if score is None or error is None or not (0 <= score <= 1 and 0 <= error <= 1):
        return None
    # Replies to one conversation are alike, so where there is a spread it says how many they are worth.
    count = score * (1 - score) / error**2 if error > 1e-6 else replies
    if not count or count < 0:
        return None
    return [round(end, 4) for end in wilson_interval(score, count)]
