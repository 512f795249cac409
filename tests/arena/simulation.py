"""Battles between models whose true ratings are known."""

import numpy as np

from modelyard.domain.arena.battles import Battle
from modelyard_arena.bradley_terry import ELO
from modelyard_arena.tally import Tally


def results(left, right, wins=0, losses=0, ties=0):
    counts = {"left": wins, "right": losses, "tie": ties}
    return [Battle(left, right, winner) for winner, count in counts.items() for _ in range(count)]


def tally_of(*groups):
    return Tally().with_battles(battle for group in groups for battle in group)


def simulated(truth, battles, chance, ties=0.0, reach=None):
    """Random pairs, at most `reach` places apart. Ties take equally from both sides, so the expected score stays."""
    first = chance.integers(len(truth), size=battles)
    second = (first + chance.integers(1, reach or len(truth), size=battles)) % len(truth)
    score = 1 / (1 + np.exp((truth[second] - truth[first]) / ELO))
    tied, draw = ties * 4 * score * (1 - score), chance.random(battles)
    outcome = np.where(draw < tied, 2, np.where(draw < score + tied / 2, 0, 1))
    names = tuple(map(str, range(len(truth))))
    return Tally().with_counts(names, np.stack([first, second], axis=1), np.eye(3, dtype=np.int64)[outcome])
