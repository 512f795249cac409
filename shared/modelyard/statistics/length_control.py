"""The win rate that a model would have if its replies were as long as its opponent's."""

import numpy as np
from scipy import special

from modelyard.statistics.arrays import Floats

# On the slope, for each example. Without it, a model could raise its rate by cutting its bad replies short.
_PENALTY = 0.01
_STEPS = 50


def length_controlled(shares: Floats, extra_lengths: Floats) -> float | None:
    """Fits share = logistic(a + b * tanh(extra length / its typical size)), and gives logistic(a). NaN is left out."""
    is_known = ~np.isnan(shares + extra_lengths)
    shares, extra_lengths = shares[is_known], extra_lengths[is_known]
    if not len(shares):
        return None
    rate, typical = float(shares.mean()), np.sqrt(np.mean(extra_lengths**2))
    if typical == 0 or not 1e-9 < rate < 1 - 1e-9:
        return rate
    terms = np.stack([np.ones(len(shares)), np.tanh(extra_lengths / typical)])
    penalty = np.diag([1e-12, _PENALTY * len(shares)])
    weights = np.array([special.logit(rate), 0])
    for _ in range(_STEPS):
        fitted = special.expit(weights @ terms)
        curvature = (terms * fitted * (1 - fitted)) @ terms.T + penalty
        step = np.linalg.solve(curvature, terms @ (shares - fitted) - penalty @ weights)
        # Far from the maximum, a whole step of Newton's method can overshoot.
        weights += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-6:
            break
    return float(special.expit(weights[0]))
