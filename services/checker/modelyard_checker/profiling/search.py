"""Chooses the next concurrency, so that a small budget is spent where the latency crosses the target. Pure.

The search raises the concurrency until a level is slower than the target. It then spends the remaining budget where
that most reduces the error of the interpolated throughput, and stops once the error is small.
"""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from modelyard_checker.profiling.curve import Timings, crossing

# Each level wastes about a round of requests, so there are few. Up to `_CHEAP` at once, a wasted round hardly matters.
_GROWTH, _CHEAP = 5, 25
# The limit of one step up, as a multiple of the concurrency at which a saturated engine would reach the target:
# `_FAR` if the expected crossing is within `_STEEP` times that concurrency, and `_NEAR` otherwise.
_STEEP, _FAR, _NEAR = 1.85, 1.8, 1.6
# A climb aims this far past the expected crossing: a level just short of it costs as much and brackets nothing.
_OVERSHOOT = 1.2
# How many standard errors a level's mean may be off by.
_Z_SCORE = 2
# The figure's relative error at which more requests are not worth their time.
_TARGET_ERROR = 0.01
# The spread of latencies, as a share of their mean, that is assumed until enough of them have been seen.
_USUAL_SPREAD, _USUAL_WEIGHT = 0.08, 4
# The weight of the interpolation error between two distant levels.
_BEND = 0.25
# How many rounds of requests the search plans ahead.
_HORIZON = 5


class Budget(NamedTuple):
    """The remaining time and requests, and the highest concurrency allowed."""

    seconds: float
    requests: int
    concurrency: int


def next_concurrency(timings: Timings, current: int, target: float, left: Budget) -> int | None:
    """Returns `current` to stay at this level, and None to stop."""
    if len(timings.get(current, ())) < _min_requests(current):
        return current
    means = {concurrency: fmean(seconds) for concurrency, seconds in timings.items()}
    counts = {concurrency: len(seconds) for concurrency, seconds in timings.items()}
    spread = _spread(timings, means)
    standard_error = _Z_SCORE * spread / math.sqrt(counts[current])
    if means[1] >= target:
        return None if means[1] * (1 - standard_error) > target else 1
    point = crossing(means, target)
    if point is None:
        return _climb(means, current, target, left, standard_error)
    # The flatter the curve, the further an error in latency moves the crossing.
    noise = spread * target / (target - means[1]) * (point - 1) / point
    return _refine(counts, current, point, max(noise, spread), target, left)


def _min_requests(concurrency: int) -> int:
    """The number of requests that a level needs before its mean is used."""
    return min(concurrency + 1, max(12, concurrency // 3))


def _spread(timings: Timings, means: Mapping[int, float]) -> float:
    squares = sum((one / means[level] - 1) ** 2 for level, seconds in timings.items() for one in seconds)
    freedom = sum(len(seconds) - 1 for seconds in timings.values())
    return math.sqrt((squares + _USUAL_WEIGHT * _USUAL_SPREAD**2) / (freedom + _USUAL_WEIGHT))


def _affordable(concurrency: int, current: int, latency: float, left: Budget) -> float:
    """How many timed requests the remaining budget allows at a level. A change of level wastes about two rounds."""
    rounds = left.seconds / latency
    if concurrency == current:
        return min(left.requests, concurrency * rounds)
    untimed = max(concurrency - current, 0) + 1.25 * concurrency
    return min(left.requests - untimed, concurrency * (rounds - 1.5))


def _climb(means: Mapping[int, float], current: int, target: float, left: Budget, standard_error: float) -> int | None:
    top = max(means)
    # From a level well below, because between close ones the slope is mostly noise.
    base = max((level for level in means if level <= top / 2), default=top)
    slope = (means[top] - means[base]) / (top - base) if base < top else 0
    expected = top + (target - means[top]) / slope if slope > 0 else math.inf
    # A flat start says little: the engine may saturate, and from there on latency is proportional to the load.
    if_saturated = top * target / means[top]
    reach = max(if_saturated * (_FAR if expected <= if_saturated * _STEEP else _NEAR), _CHEAP)
    wanted = math.ceil(min(expected * _OVERSHOOT, top * _GROWTH, reach, left.concurrency))
    may_be_over = current == top and means[top] * (1 + standard_error) > target
    for concurrency in range(wanted, top, -1):
        latency = means[top] + max(slope, 0) * (concurrency - top)
        if (bought := _affordable(concurrency, current, latency, left)) >= _min_requests(concurrency):
            # Changing level is costly, so first spend spare requests on a level that may really be over the target.
            can_spare = (
                concurrency == wanted
                and bought > 2 * _min_requests(concurrency)
                and standard_error > _Z_SCORE * _TARGET_ERROR
            )
            return current if may_be_over and can_spare else concurrency
    return current if may_be_over else None


def _refine(
    counts: Mapping[int, int], current: int, point: float, noise: float, target: float, left: Budget
) -> int | None:
    # With an unlimited budget, more requests at the current level would always look free.
    left = left._replace(requests=min(left.requests, math.ceil(_HORIZON * (point + 10))))

    def error_after(here: float, there: int) -> float:
        """The expected error if the share `here` is spent at the current level, and the rest at level `there`."""
        rest = Budget(left.seconds * (1 - here), int(left.requests * (1 - here)), left.concurrency)
        planned: dict[int, float] = dict(counts)
        planned[current] += here * _affordable(current, current, target, left)
        if (bought := _affordable(there, current, target, rest)) >= _min_requests(there):
            planned[there] = planned.get(there, 0) + bought
        return _error(planned, point, noise)

    if _error(counts, point, noise) <= _TARGET_ERROR:
        return None
    low, high = _around(counts, point)
    best = min((low, high, round(point)), key=lambda there: error_after(0, there))
    return best if error_after(0, best) < min(error_after(here, best) for here in (0.1, 1)) else current


def _around(counts: Mapping[int, float], point: float) -> tuple[int, int]:
    return max(level for level in counts if level <= point), min(level for level in counts if level >= point)


def _error(counts: Mapping[int, float], point: float, noise: float) -> float:
    """The figure's expected relative error: the two means' noise, and the curve's bend between them."""
    low, high = _around(counts, point)
    share = (point - low) / max(high - low, 1)
    variance = noise**2 * ((1 - share) ** 2 / counts[low] + share**2 / counts[high])
    bend = _BEND * (point - low) * (high - point) / point**2 if high - low > 1 else 0
    return math.sqrt(variance + bend**2)
