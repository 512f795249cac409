"""Replays recorded verdicts and simulated models through the race, and compares figures with AlpacaEval's own.

python -m benchmarks.early_stopping FOLDER [--seeds N] [--first-seed N] [--only replay|equal|power|published]

FOLDER holds alpacaeval.csv.gz (left, right, winner, group, left_length, right_length) and alpacaeval-published.csv.
"""

import argparse
import csv
import gzip
from pathlib import Path

import numpy as np
from scipy import stats

from modelyard.parsing.battles import read_battles
from modelyard_arena.battle_file import BattleFile
from modelyard_arena.standings import Anchor
from tests.shared.statistics.simulation import EQUAL_MODELS, alpaca_eval, exact_false_winners, raced, replay, verdicts


def replays(folder, seeds):
    shares = alpaca_eval(folder)
    rates = shares.mean(1)
    # With wins and losses exchanged, the baseline is behind nearly all and cannot end the race by winning it.
    fields = {
        "16 models": (shares, 16),
        "16 models, wins and losses exchanged": (1 - shares, 16),
        "8 close siblings, wins and losses exchanged": (1 - shares[(rates > 0.05) & (rates < 0.08)], 8),
    }
    for name, (models, candidates) in fields.items():
        used, regret, candidates_regret, is_named = np.array([replay(models, candidates, seed) for seed in seeds]).T
        print(
            f"{name} (of {len(models)}): {used.mean():.3f} of the judgments, at most {used.max():.3f}; leader within "
            f"2 points {np.mean(regret <= 0.02):.1%}, first candidate {np.mean(candidates_regret <= 0.02):.1%}; "
            f"winner named {is_named.mean():.1%}, and not the best {np.mean(is_named * regret > 0):.1%}"
        )


def false_winners(seeds):
    exact = [exact_false_winners(total, judge_all) for total in range(1, 1025) for judge_all in (False, True)]
    print(
        f"Exactly, for two models and up to 1,024 wins and losses: at most {max(exact):.2%}; {exact[-2]:.2%} at 1,024"
    )
    for name, (measure, draw) in EQUAL_MODELS.items():
        rates = {
            (models, total): np.mean(
                [
                    raced(draw(np.random.default_rng(seed), (models, total)), measure)[0].winner is not None
                    for seed in seeds
                ]
            )
            for models, total in ((2, 8), (2, 30), (2, 1024), (3, 30), (3, 128), (9, 128), (33, 30))
        }
        print(name, *(f"{models} x {total}: {rate:.1%}" for (models, total), rate in rates.items()), sep="   ")


def power(seeds):
    for rates in ([0.7], [0.8], [0.9], [0.8, 0.4, 0.3], [0.9, 0.6, 0.3], [0.9, 0.7, 0.6]):
        for total in (30, 128):
            races = [raced(verdicts(np.random.default_rng(seed), [0.5, *rates], total))[0] for seed in seeds]
            print(f"Win rates {rates} on {total}: the best is named {np.mean([one.winner == 1 for one in races]):.0%}")


def published(folder):
    rows = read_battles(gzip.decompress((folder / "alpacaeval.csv.gz").read_bytes()), with_details=True)
    board = BattleFile(rows).board(Anchor())
    with (folder / "alpacaeval-published.csv").open() as file:
        names, *columns = zip(*list(csv.reader(file))[1:], strict=True)
    theirs = np.array(columns, float)
    fields = "win_ratio", "win_ratio_standard_error", "length_controlled_win_rate"
    ours = 100 * np.array([[board[name][field] for name in names] for field in fields])
    print(f"Win rates differ by at most {np.abs(ours[0] - theirs[0]).max():.4f} points")
    print(f"Standard errors differ by at most {np.abs(ours[1] / theirs[1] - 1).max():.2%}")
    for name, rates in (("With length control", ours[2]), ("Without", ours[0])):
        apart = np.abs(rates - theirs[2])
        print(
            f"{name}: {apart.mean():.2f} points from their controlled rates, median {np.median(apart):.2f}, at most "
            f"{apart.max():.2f} ({names[apart.argmax()]}); Spearman {stats.spearmanr(rates, theirs[2])[0]:.3f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--only", choices=["replay", "equal", "power", "published"])
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    parts = {
        "replay": lambda: replays(given.folder, seeds),
        "equal": lambda: false_winners(seeds),
        "power": lambda: power(seeds),
        "published": lambda: published(given.folder),
    }
    for name in [given.only] if given.only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
