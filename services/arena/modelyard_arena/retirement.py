"""Decides which models to retire, and why. Pure; docs/explanation/ratings.md gives the reasoning."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from modelyard.broker.rpc.retire import Retirement
from modelyard.domain.arena.standings import MIN_BATTLES
from modelyard_arena.bradley_terry import Fit, Floats

_RISK = 0.25
# The prior, as Elo lead: weight. The test detects these leads fastest: over a close rival, and over a broken model.
_LEADS = {30: 0.8, 300: 0.2}
# A battle needs two models.
_FEWEST = 2


class Rules(NamedTuple):
    top: int
    max_battles: int
    max_lifetime: float | None = None


class RetirementCandidate(NamedTuple):
    submission_id: str
    age: float = 0
    """Seconds since the model passed its stress check."""
    battles: bool = True
    """False for a scorer, and for a model that has no engine just now."""
    spared_as: str | None = None


def is_clear(leads: Floats, errors: Floats) -> Floats:
    """Whether each lead is significant. However often it is tested, a false lead passes with probability <= `_RISK`.

    This is a sequential likelihood ratio, of half-normal leads against none, and the bound is Ville's inequality.
    """
    variance = np.clip(errors, 1e-6, 1e6) ** 2
    ratios = []
    for size, share in _LEADS.items():
        wider = variance + size**2
        score = leads * size / np.sqrt(variance * wider)
        ratios.append(np.log(2 * share * np.sqrt(variance / wider)) + score**2 / 2 + special.log_ndtr(score))
    passes: Floats = np.logaddexp(*ratios) >= -math.log(_RISK)
    return passes


def plan_retirement(candidates: Sequence[RetirementCandidate], fit: Fit | None, rules: Rules) -> list[Retirement]:
    """The models to retire, worst first. Protected models are included, with `spared_as` set."""
    index = fit.tally.index if fit else {}
    contenders = [one.submission_id for one in candidates if one.battles]
    rated = [name for name in contenders if fit and name in index and fit.battles[index[name]] >= MIN_BATTLES]
    beaten = dict(_outside_the_top(rated, fit, rules)) if fit and len(rated) > rules.top else {}

    def rank(one: RetirementCandidate) -> tuple[bool, float, float]:
        rating = fit.ratings[index[one.submission_id]] if fit and one.submission_id in rated else -math.inf
        return one.submission_id not in beaten, rating, -one.age

    plan, left = [], len(contenders)
    for one in sorted(candidates, key=rank):
        reason = beaten.get(one.submission_id)
        if reason is None and rules.max_lifetime is not None and one.age >= rules.max_lifetime:
            fought = fit.battles[index[one.submission_id]] if fit and one.submission_id in index else 0
            reason = (
                f"It has served for {_span(one.age)}, with {fought:,} battles, "
                f"and the maximum lifetime is {_span(rules.max_lifetime)}."
            )
        if reason:
            spared_as = one.spared_as or ("one of the arena's last two" if one.battles and left <= _FEWEST else None)
            left -= one.battles and spared_as is None
            plan.append(Retirement(submission_id=one.submission_id, reason=reason, spared_as=spared_as))
    return plan


def _outside_the_top(names: list[str], fit: Fit, rules: Rules) -> Iterator[tuple[str, str]]:
    models = np.array([fit.tally.index[name] for name in names])
    ratings, battles, errors = fit.ratings[models], fit.battles[models], fit.pair_errors(models)
    # Row by row, how far each other model is ahead.
    leads = np.where(np.isfinite(errors), ratings - ratings[:, None], 0)
    clear = is_clear(leads, errors)
    # The required lead shrinks to zero as the battle budget runs out. The rival's battles count too. Otherwise a new
    # model's lucky start could push out a model that has used its whole budget.
    to_come = 1 - np.minimum(battles[:, None], battles) / rules.max_battles
    to_come[np.ix_(battles >= rules.max_battles, battles >= rules.max_battles / 2)] = 0
    likely = is_clear(leads / np.maximum(to_come, 1e-9) ** 2, errors)
    for row, name in enumerate(names):
        is_sure = clear[row].sum() >= rules.top
        ahead = np.flatnonzero(clear[row] if is_sure else np.logical_or(clear[row], likely[row]))
        if len(ahead) >= rules.top:
            last = ahead[np.argsort(-leads[row, ahead])[rules.top - 1]]
            how = "clearly outside" if is_sure else "outside"
            limit = "" if is_sure else f" of at most {rules.max_battles:,}"
            yield (
                name,
                f"It is {how} the top {rules.top} after {battles[row]:,}{limit} battles: number {rules.top}, "
                f"{names[last]}, is ahead by {leads[row, last]:.1f} points, with a standard error of "
                f"{errors[row, last]:.1f}.",
            )


def _span(seconds: float) -> str:
    units = ((86400, "days"), (3600, "h"), (60, "min"))
    size, unit = next((one for one in units if seconds >= 2 * one[0]), (1, "s"))
    return f"{seconds / size:.3g} {unit}"
