"""The KL divergence between two models' next-token distributions, from only the likeliest tokens of each.

docs/explanation/fidelity.md derives the estimate and gives its error.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

from modelyard.statistics.arrays import Flags, Floats, Integers

# Engines write -9999 for a token that is impossible, which would swamp the spread of the others.
_LEAST_LOGPROB = -100.0
# The logits are at best float32, so a smaller rest is rounding.
_LEAST_REST = 1e-7
_LEAST_SPREAD = 1e-6
_FITTING_STEPS = 12


class Likeliest(NamedTuple):
    """A row for each position, with the likeliest token first."""

    tokens: Integers
    logprobs: Floats


def divergences(source: Likeliest, served: Likeliest) -> Floats:
    """KL(source || served) at each position, in nats."""
    log_p, log_q = np.maximum(source.logprobs, _LEAST_LOGPROB), np.maximum(served.logprobs, _LEAST_LOGPROB)
    is_same = source.tokens[:, :, None] == served.tokens[:, None, :]
    is_known = is_same.any(axis=2)
    # A token that is not among the served model's likeliest is at most as likely as the last of those.
    shifts = np.where(is_known, (is_same * log_q[:, None, :]).sum(axis=2), log_q[:, -1:]) - log_p
    mean, spread, expected = _fit(shifts, is_known)

    bound = (shifts - mean) / spread
    ratios = np.exp(np.where(is_known, shifts, mean + spread**2 / 2 + log_ndtr(bound - spread) - log_ndtr(bound)))
    p = np.exp(log_p)
    p_rest = np.maximum(1 - p.sum(axis=1), _LEAST_REST)
    seen_in_rest = (np.exp(log_q) * ~is_same.any(axis=1)).sum(axis=1)
    q_rest = np.maximum(1 - (p * ratios).sum(axis=1), np.maximum(seen_in_rest, _LEAST_REST))
    rest = p_rest * (np.log(p_rest / q_rest) + spread[:, 0] ** 2 / 2)
    total: Floats = rest - (p * expected).sum(axis=1)
    return np.maximum(total, 0)


def _fit(shifts: Floats, is_known: Flags) -> tuple[Floats, Floats, Floats]:
    """A normal distribution for each row, by expectation-maximization. A shift that is not known is an upper bound.

    Returns its mean and its standard deviation, and the expected value of each shift.
    """
    expected, variances = shifts, np.zeros_like(shifts)
    for _ in range(_FITTING_STEPS):
        mean = expected.mean(axis=1, keepdims=True)
        spread = np.sqrt(((expected - mean) ** 2 + variances).mean(axis=1, keepdims=True)) + _LEAST_SPREAD
        bound = (shifts - mean) / spread
        hazard = np.exp(-(bound**2) / 2 - math.log(2 * math.pi) / 2 - log_ndtr(bound))
        expected = np.where(is_known, shifts, mean - spread * hazard)
        variances = np.where(is_known, 0, spread**2 * np.maximum(1 - bound * hazard - hazard**2, 0))
    return mean, spread, expected
