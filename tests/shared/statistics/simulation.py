"""Simulated and recorded results, as a row for each model with the baseline first, and races on them."""

import csv
import gzip

import numpy as np
from scipy import stats

from modelyard.statistics.bounded_mean import Sums, p_value
from modelyard.statistics.looks import looks, run
from modelyard.statistics.observations import Observed, Table
from modelyard.statistics.race import ranking


def verdicts(chance, rates, total):
    """A judge picks a reply in each of two orders, so a share is 0, 0.5 or 1. Half of the time it picks only once."""
    picks = chance.random((2, len(rates), total)) < np.array(rates)[:, None]
    return np.where(chance.random(picks.shape[1:]) < 0.5, picks[0], picks.mean(0))


def _with_gaps(chance, shape):
    return np.where(chance.random(shape) < 0.3, np.nan, chance.integers(0, 2, shape))


EQUAL_MODELS = {
    "wins and losses": ("share", lambda chance, shape: chance.integers(0, 2, shape)),
    "mostly ties": ("share", lambda chance, shape: chance.choice([0, 0.5, 1], shape, p=[0.1, 0.8, 0.1])),
    "probabilities": ("share", lambda chance, shape: chance.beta(0.5, 0.5, shape)),
    "small wins, rare heavy losses": (
        "share",
        lambda chance, shape: chance.choice([0, 0.55], shape, p=[1 / 11, 10 / 11]),
    ),
    "wins, some heavy losses": ("share", lambda chance, shape: chance.choice([0, 0.75], shape, p=[1 / 3, 2 / 3])),
    "unreadable verdicts": ("share", _with_gaps),
    "scores with heavy tails": (
        "score",
        lambda chance, shape: chance.standard_cauchy(shape) + chance.normal(0, 9, shape[1]),
    ),
}


def raced(values, measure="share", **options):
    total = values.shape[1]
    table = Table.of({str(place): Observed(row) for place, row in enumerate(values)}, "0", measure, total)
    return run(table, total, 0.02, **options), table


def alpaca_eval(folder):
    shares = {}
    with gzip.open(folder / "alpacaeval.csv.gz", "rt") as file:
        for row in csv.DictReader(file):
            shares.setdefault(row["left"], np.full(805, np.nan))[int(row["group"])] = float(row["winner"])
    return np.array(list(shares.values()))


def replay(shares, candidates, seed):
    """Gives the part of the judgments used, the leader's distance from the best with and without the baseline among
    them, and whether there is a winner."""
    chance, total = np.random.default_rng(seed), shares.shape[1]
    drawn = chance.permutation(shares)[:candidates, chance.permutation(total)]
    values = np.vstack([np.full(total, 0.5), drawn])
    race, table = raced(values)
    order = ranking(table.first(race.examples), race)
    rates = np.nanmean(values, 1)
    regrets = rates.max() - rates[order[0]], rates[1:].max() - rates[order[order > 0][0]]
    return race.examples[1:].sum() / drawn.size, *regrets, race.winner is not None


def exact_false_winners(total, judge_all=False):
    """For one candidate that wins or loses by a coin's toss, summed over every path through the looks."""
    undecided = np.ones(1)
    for examples, risk in looks(total, judge_all):
        more = examples + 1 - len(undecided)
        undecided = np.convolve(undecided, stats.binom.pmf(np.arange(more + 1), more, 0.5))
        wins = np.arange(examples + 1.0)
        wins = np.maximum(wins, examples - wins)
        undecided[p_value(Sums(np.full_like(wins, examples), wins, wins, wins), 0.5, 0) <= risk / 2] = 0
    return 1 - undecided.sum()
