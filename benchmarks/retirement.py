"""Modelyard's retirement against a fixed 5,000 battles each, on the same simulated entrants.

    python -m benchmarks.retirement [--seeds 500]

The arena has room for ten, and the next entrant comes when a place is free. Both rules get the arena's own pairing and
fit. A run ends when only the top five are left.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

from modelyard.domain.arena.pairing import pairing_weights
from modelyard.settings import Settings
from modelyard_arena.bradley_terry import ELO, Fit
from modelyard_arena.retirement import RetirementCandidate, Rules, plan_retirement
from modelyard_arena.tally import Tally

SPREAD, TOP, ROOM, FIXED = 30, 5, 10, 5000
BATTLES_PER_LOOK = 500
RULES = Rules(TOP, Settings.model_fields["max_battles"].default)


def ours(live, fit):
    candidates = [RetirementCandidate(str(model)) for model in live]
    return {int(one.submission_id) for one in plan_retirement(candidates, fit, RULES)}


def fixed(live, fit):
    """Of those that have had their battles, the best five stay."""
    done = sorted((model for model in live if fit.battles[model] >= FIXED), key=lambda model: -fit.ratings[model])
    return set(done[TOP:])


def play(live, standard_errors, truth, chance):
    """One look's battles, drawn as `choose_pair` would draw them one by one."""
    first, second = np.array([pairing_weights(standard_errors.get(model)) for model in live]).T
    odds = first[:, None] / first.sum() * second / (second.sum() - second[:, None])
    np.fill_diagonal(odds, 0)
    played = chance.multinomial(BATTLES_PER_LOOK, odds.ravel() / odds.sum()).reshape(odds.shape)
    pairs, played = np.array(live)[np.argwhere(played)], played[played > 0]
    wins = chance.binomial(played, 1 / (1 + np.exp((truth[pairs[:, 1]] - truth[pairs[:, 0]]) / ELO)))
    return pairs, np.stack([wins, played - wins, 0 * wins], axis=1)


def run(rule, truth, chance):
    """The battles that each entrant fought, and how many of the true top five were retired."""
    tally, live, standard_errors, names = Tally(), [], {}, ()
    while True:
        while len(live) < ROOM and len(names) < len(truth):
            live.append(len(names))
            names += (str(len(names)),)
        if len(live) <= TOP:
            return tally.totals.sum(axis=1), len(set(np.argsort(truth)[-TOP:]) - set(live))
        tally = tally.with_counts(names, *play(live, standard_errors, truth, chance))
        fit = Fit(tally)
        standard_errors = {model: fit.standard_errors[model] for model in live}
        live = sorted(set(live) - rule(live, fit))


def compare(seed, candidates=200):
    truth = np.random.default_rng(seed).normal(0, SPREAD, candidates)
    figures = []
    for number, rule in enumerate((ours, fixed)):
        battles, lost = run(rule, truth, np.random.default_rng([seed, number]))
        figures += [battles.mean(), np.median(battles), lost]
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=500)
    parser.add_argument("--entrants", type=int, default=200)
    parser.add_argument("--processes", type=int)
    given = parser.parse_args()
    with ProcessPoolExecutor(given.processes) as pool:
        table = np.array(list(pool.map(partial(compare, candidates=given.entrants), range(given.seeds))))

    def mean(values, digits):
        return f"{values.mean():.{digits}f} ± {values.std(ddof=1) / len(values) ** 0.5:.{digits}f}"

    print(f"Means of {given.seeds} seeds, with their standard errors")
    for name, (battles, median, lost) in (("Modelyard", table.T[:3]), (f"{FIXED} each", table.T[3:])):
        print(f"{name:10} battles each {mean(battles, 0)}, median {median.mean():.0f}; top five lost {mean(lost, 3)}")
    print(f"Battles: {table[:, 0].mean() / table[:, 3].mean():.3f} of the fixed rule's, ", end="")
    print(f"{table[:, 0].mean() / FIXED:.3f} of exactly {FIXED} each")
    print(f"Top five lost, ours less the fixed rule's: {mean(table[:, 2] - table[:, 5], 3)}")


if __name__ == "__main__":
    main()
