"""Turns a fit into the published standings: anchored ratings with intervals, or null if unknown. Pure."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from modelyard.domain.arena.standings import MIN_BATTLES, Standing
from modelyard_arena.bradley_terry import Fit

_Z95 = 1.959964
# In a chain of models where each never lost to the next, ratings would grow without limit.
_FARTHEST = 2000


class Anchor(NamedTuple):
    model: str | None = None
    """If this is None, or the model has no battles, the mean rating is anchored."""
    rating: float = 1000


def standings_of(
    fit: Fit, anchor: Anchor, live: Collection[str] = (), unserved: Collection[str] = ()
) -> dict[str, Standing]:
    """The best first. Only one group is rated: the anchor's, else the one with most live models, then most battles."""
    tally = fit.tally
    anchored = tally.index.get(anchor.model or "")
    group = fit.groups[anchored] if anchored is not None else _main_group(fit, live)
    is_rated = (fit.groups == group) & (fit.battles >= MIN_BATTLES)
    is_rated[[tally.index[name] for name in unserved]] = False
    if anchored is not None:
        is_rated[anchored] = True
    rated = np.flatnonzero(is_rated)
    reference = rated if anchored is None else np.array([anchored])
    figures: dict[int, tuple[float, float]] = {}
    if len(rated) > (anchored is None):
        leads = fit.ratings[rated] - fit.ratings[reference].mean()
        margins = _Z95 * fit.errors(rated, reference)
        figures = dict(zip(rated.tolist(), zip(leads.tolist(), margins.tolist(), strict=True), strict=True))

    standings = {}
    for model, (wins, losses, ties) in enumerate(tally.totals.tolist()):
        standing = Standing(wins + losses + ties, wins, ties)
        lead, margin = figures.get(model, (None, 0))
        if lead is not None and abs(lead) <= _FARTHEST:
            rating = anchor.rating + lead
            standing = standing._replace(
                rating=round(rating, 2),
                margin=round(margin, 2),
                standard_error=round(float(fit.standard_errors[model]), 2),
            )
        else:
            why = "few" if standing.battles < MIN_BATTLES else "unlinked" if fit.groups[model] != group else "unknown"
            standing = standing._replace(unrated="unserved" if tally.names[model] in unserved else why)
        standings[tally.names[model]] = standing
    return dict(sorted(standings.items(), key=lambda one: (one[1].rating is None, -(one[1].rating or 0), one[0])))


def _main_group(fit: Fit, live: Collection[str]) -> int:
    is_live = np.array([name in live for name in fit.tally.names]) & (fit.battles >= MIN_BATTLES)
    return int(np.lexsort([np.bincount(fit.groups, fit.battles), np.bincount(fit.groups, is_live)])[-1])
