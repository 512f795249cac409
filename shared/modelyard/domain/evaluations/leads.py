"""A candidate's lead over the baseline on one example, in the judge's own unit. The lowest is the worst regression."""

from modelyard.domain.evaluations.dataset import BLOCK
from modelyard.domain.evaluations.records import Likelihood, PairVerdict

SUMMARY = 256 * BLOCK
"""Leads are stored for this many examples together, so that a few reads are enough to put all pairs in order."""


def lead_by_verdict(verdict: PairVerdict | None) -> float | None:
    # Rounded, because the mean of p and 1 - p may miss 0.5 in its last digit.
    return None if verdict is None or verdict.share is None else round(verdict.share - 0.5, 9)


def lead_by_score(baseline: float | None, candidate: float | None) -> float | None:
    return None if baseline is None or candidate is None else candidate - baseline


def lead_by_likelihood(baseline: Likelihood | None, candidate: Likelihood | None) -> float | None:
    """In bits per byte. As in the win rate, the model with fewer bits wins."""
    if not (baseline and candidate and baseline.size and candidate.size):
        return None
    return (baseline.bits - candidate.bits) / max(baseline.size, candidate.size)
