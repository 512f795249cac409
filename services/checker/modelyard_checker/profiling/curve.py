"""Computes the record's `latencies` and `throughput_3p7s` from timed requests. Pure."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean, quantiles

from modelyard.domain.submissions.events import LatencyLevel

Timings = Mapping[int, Sequence[float]]
"""For each concurrency that was measured, the seconds that its requests took."""


def levels_of(timings: Timings) -> list[LatencyLevel]:
    return [_level(concurrency, seconds) for concurrency, seconds in sorted(timings.items())]


def _level(concurrency: int, seconds: Sequence[float]) -> LatencyLevel:
    cuts = quantiles(seconds, n=10, method="inclusive") if len(seconds) > 1 else [*seconds] * 9
    return LatencyLevel(
        batch_size=concurrency,
        # Little's law, which holds because the load is constant. Counting over a window would miss partial requests.
        throughput=_rounded(concurrency / fmean(seconds)),
        latency_mean=_rounded(fmean(seconds)),
        latency_p50=_rounded(cuts[4]),
        latency_p90=_rounded(cuts[8]),
    )


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def crossing(means: Mapping[int, float], target: float) -> float | None:
    """The concurrency at which the mean latency first reaches the target, between two levels. None outside them."""
    points = sorted(means.items())
    if points and points[0][1] >= target:
        return points[0][0] if points[0][1] == target else None
    for (low, faster), (high, slower) in pairwise(points):
        if slower >= target:
            return low + (high - low) * (target - faster) / (slower - faster)
    return None


def throughput_at(levels: Sequence[LatencyLevel], target: float) -> float | None:
    concurrency = crossing({level.batch_size: level.latency_mean for level in levels}, target)
    return None if concurrency is None else round(concurrency / target, 2)
