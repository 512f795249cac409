"""A refit of a million battles among 1,000 models beside evalica's, and an arena's first start beside its restart.

pip install evalica && python -m benchmarks.ratings [--battles N] [--models N] [--fit-only]
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import evalica
import numpy as np

from modelyard.broker.connection import connect
from modelyard.domain.arena.battles import Battle
from modelyard.settings import Settings
from modelyard_arena.battle_counter import BattleCounter
from modelyard_arena.bradley_terry import ELO, Fit
from modelyard_arena.standings import Anchor, standings_of
from modelyard_arena.tally import Tally
from tests.arena.simulation import simulated
from tests.support.buckets import Buckets
from tests.support.servers import nats_server


def timed(work):
    times = []
    for _ in range(3):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
    return statistics.median(times), result


def battles_of(tally, chance):
    names = tally.names
    battles = [
        Battle(names[first], names[second], winner)
        for (first, second), counts in zip(tally.pairs.tolist(), tally.counts.tolist(), strict=True)
        for winner, count in zip(("left", "right", "tie"), counts, strict=True)
        for _ in range(count)
    ]
    return [battles[place] for place in chance.permutation(len(battles))]


def compare_fits(tally, battles):
    refit, board = timed(lambda: standings_of(Fit(tally.with_battles(battles[:0])), Anchor()))
    whole, _ = timed(lambda: standings_of(Fit(Tally().with_battles(battles)), Anchor()))
    outcomes = {"left": evalica.Winner.X, "right": evalica.Winner.Y, "tie": evalica.Winner.Draw}
    lefts, rights, winners = zip(*((left, right, outcomes[winner]) for left, right, winner in battles), strict=True)
    peer, result = timed(lambda: evalica.bradley_terry(lefts, rights, winners))
    apart = np.ptp([one.rating - ELO * np.log(result.scores[name]) for name, one in board.items()])
    print(f"Refit with intervals {refit:.2f} s; from the rows {whole:.2f} s; evalica, without intervals, {peer:.2f} s")
    print(f"Ratios to evalica {refit / peer:.2f} and {whole / peer:.2f}; the ratings are at most {apart:.2f} apart")


async def compare_starts(battles, folder):
    with nats_server(folder) as server:
        settings = Settings(**server.settings)
        async with connect(settings) as broker:
            started, numbered = time.perf_counter(), list(enumerate(battles))
            for start in range(0, len(battles), 500):
                await asyncio.gather(*(broker.battles.append(str(n), one) for n, one in numbered[start : start + 500]))
            print(f"Stored {len(battles) / (time.perf_counter() - started):,.0f} battles a second")
            times = []
            for _ in range(2):
                started, counter = time.perf_counter(), BattleCounter(broker, Buckets(broker).locks, settings)
                await counter.catch_up()
                times.append(time.perf_counter() - started)
                assert counter.tally.counts.sum() == len(battles)
    print(f"Counting them: {times[0]:.1f} s at the first start, {times[1]:.2f} s at a restart")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--battles", type=int, default=1_000_000)
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--reach", type=int, help="Models meet only those within this many places.")
    parser.add_argument("--fit-only", action="store_true")
    given = parser.parse_args()
    chance = np.random.default_rng(0)
    tally = simulated(chance.normal(0, 60, given.models), given.battles, chance, ties=0.2, reach=given.reach)
    battles = battles_of(tally, chance)
    compare_fits(tally, battles)
    if not given.fit_only:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(compare_starts(battles, Path(folder)))


if __name__ == "__main__":
    main()
