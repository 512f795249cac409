"""Finds the operator's limits that a model's score could not be checked against. Pure."""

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
