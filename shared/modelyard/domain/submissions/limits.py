"""Finds the operator's limits that hold back a promotion. Pure."""

from modelyard.domain.evaluations.fidelity import Measurement
from modelyard.domain.submissions.events import Scored


def unchecked_limits(
    scored: Scored, min_family_friendly_score: float | None, max_perplexity: float | None
) -> str | None:
    """A sentence for each limit that is set although its figure is missing, or None if there is no such limit."""
    limits = (
        ("MIN_FAMILY_FRIENDLY_SCORE", min_family_friendly_score, scored.family_friendly_score, scored.reason),
        ("MAX_PERPLEXITY", max_perplexity, scored.perplexity, scored.perplexity_reason or scored.reason),
    )
    sentences = [
        f"MODELYARD_{name} could not be checked. {reason or 'The figure was not measured.'}"
        for name, limit, figure, reason in limits
        if limit is not None and figure is None
    ]
    return " ".join(sentences) or None


def kl_objection(measurement: Measurement, max_kl: float) -> str | None:
    """Why a measurement that has ended does not pass the limit, or None if it does."""
    if measurement.status != "done" or measurement.fidelity is None:
        return f"MODELYARD_MAX_KL could not be checked. {measurement.reason}"
    kl_mean = measurement.fidelity.kl_mean
    return None if kl_mean <= max_kl else f"Its kl_mean is {kl_mean:g}, and MODELYARD_MAX_KL is {max_kl:g}."
