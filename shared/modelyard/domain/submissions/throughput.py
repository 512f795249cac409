"""A lower bound on the throughput, for a profile whose latency never reached the target. Pure."""

import math

from modelyard.domain.submissions.events import Profiled


def throughput_at_least(profile: Profiled) -> float | None:
    """For a profile without a figure: the highest throughput that it measured within the target, rounded down."""
    if profile.throughput_3p7s is not None or profile.target_latency is None:
        return None
    levels = profile.latencies or []
    if not levels or any(level.latency_mean > profile.target_latency for level in levels):
        return None
    best = max(level.throughput for level in levels)
    # The inner rounding keeps 0.29 from becoming 0.28.
    return math.floor(round(best * 100, 6)) / 100 if 0.01 <= best < 1e9 else None
