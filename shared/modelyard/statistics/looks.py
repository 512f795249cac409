"""The rule of the race: when it looks at the results, whom it drops, and when it stops.

Every call starts again at the first look, and reads only what each look asked for. So the outcome does not depend on
crashes, or on what earlier evaluations happen to have stored.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from modelyard.domain.evaluations.dataset import BLOCK
from modelyard.domain.evaluations.evaluation import Requirement
from modelyard.statistics.arrays import Flags, Integers
from modelyard.statistics.bounded_mean import p_value
from modelyard.statistics.observations import Pairs, Table

Reason = Literal["winner", "tolerance", "requirement", "no_more_examples"]
RISK = 0.048
"""Of naming a winner among equal models, over all looks together. The p-values are approximate, so it is below 5%."""


@dataclass
class Race:
    """Each array has an entry for each model."""

    contenders: Flags
    examples: Integers
    """How many examples the looks have read."""
    behind: Flags
    """Row i marks the models that are clearly better than i."""
    take: int = 0
    winner: int | None = None
    is_met: bool = False
    reason: Reason | None = None


def looks(total: int, judge_all: bool = False) -> list[tuple[int, float]]:
    """After how many examples to look, and the part of the risk that each look may use."""
    if judge_all or total <= 2 * BLOCK:
        return [(total, RISK)]
    # A look after more than two thirds of the examples would save too little to pay for a round.
    early = [BLOCK << doublings for doublings in range((total * 2 // 3 // BLOCK).bit_length())]
    return [*((examples, RISK / 2 / len(early)) for examples in early), (total, RISK / 2)]


def run(
    table: Table, total: int, tolerance: float, judge_all: bool = False, requirement: Requirement | None = None
) -> Race:
    size = len(table.tried)
    race = Race(np.ones(size, np.bool_), np.zeros(size, np.int64), np.zeros((size, size), np.bool_))
    for race.take, risk in looks(total, judge_all):
        needed = race.contenders | (np.arange(size) == table.baseline)
        if (table.tried[needed] < race.take).any():
            return race
        race.examples[needed] = race.take
        race.reason = _look(race, table.first(race.examples), risk, tolerance, requirement)
        if race.reason:
            return race
    race.reason = "no_more_examples"
    return race


def _look(race: Race, table: Table, risk: float, tolerance: float, requirement: Requirement | None) -> Reason | None:
    counts = table.counts()
    # A model with no result at all cannot win, and does not keep the others from winning. The baseline does.
    models = np.flatnonzero(race.contenders & (counts > 0))
    if len(models) < 2 or not counts[table.baseline]:
        return None
    pairs = table.pairs(models)
    leader = int(np.argmax(table.means(race.contenders)[models]))
    others = np.arange(len(models)) != leader
    leads = np.where(pairs.is_higher, p_value(pairs.leads, 0, pairs.lowest), 1)

    # Any of the other models could lead a given model by luck, so that risk is divided among them.
    is_behind = (leads <= risk / 2 / (len(counts) - 1)).T & others[:, None]
    race.behind[np.ix_(models, models)] = is_behind
    # The leader has to pass every one of its tests, so here the risk need not be divided.
    rivals = others & ~is_behind.any(1)
    has_won = (leads[leader, rivals] <= risk / 2).all()
    race.winner = int(models[leader]) if has_won else None
    if has_won:
        race.behind[:, race.winner] = (counts > 0) & (np.arange(len(counts)) != race.winner)

    if requirement and len(counts) == 2:
        if _settle_requirement(race, table, pairs, risk, requirement):
            return "requirement"
        if requirement.kind == "not-worse" or has_won:
            return None
    elif has_won:
        return "winner"
    if _is_within_tolerance(pairs, leader, rivals, risk, tolerance):
        return "tolerance"
    if not requirement:
        race.contenders[models[is_behind.any(1)]] = False
    return None


def _is_within_tolerance(pairs: Pairs, leader: int, rivals: Flags, risk: float, tolerance: float) -> bool:
    """No rival is better by more than the tolerance. A leader that is further ahead than that may still win."""
    is_no_better = p_value(pairs.leads, -tolerance, pairs.lowest)[leader] <= risk
    is_near = (pairs.leads.values <= tolerance * pairs.leads.size)[leader]
    return bool(is_no_better[rivals].all() and is_near[rivals].any())


def _settle_requirement(race: Race, table: Table, pairs: Pairs, risk: float, requirement: Requirement) -> bool:
    baseline, candidate = table.baseline, 1 - table.baseline
    if requirement.kind == "better":
        is_shown, is_refuted = race.winner == candidate, race.winner == baseline
    else:
        is_shown = p_value(pairs.leads, -requirement.margin, pairs.lowest)[candidate, baseline] <= risk
        is_refuted = p_value(pairs.leads, requirement.margin, pairs.lowest)[baseline, candidate] <= risk
    # Results on a minority of the examples say too little about the others to replace a model in production.
    possible = race.take if table.measure == "share" else table.counts()[baseline]
    race.is_met = bool(is_shown and pairs.leads.size[candidate, baseline] >= possible / 2)
    return bool(race.is_met or is_refuted)
