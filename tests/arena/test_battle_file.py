import csv
import gzip
import json
import math

import numpy as np
import pytest

from modelyard.parsing.battles import read_battles
from modelyard_arena import bradley_terry as fitting
from modelyard_arena.battle_file import BattleFile
from modelyard_arena.bradley_terry import Fit
from modelyard_arena.standings import Anchor, standings_of
from modelyard_arena.tally import Tally
from tests.support.stack import Shell


def csv_of(rows, header="left,right,winner,group"):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]).encode()


def board_of(data, anchor=None):
    return BattleFile(read_battles(data, with_details=True)).board(Anchor(anchor))


def width(fields):
    return np.ptp(fields["celo_interval"])


def random_rows(count):
    chance = np.random.default_rng(1)
    return [(*chance.permutation(list("abcd"))[:2], chance.choice(["left", "right", "tie"]), n) for n in range(count)]


def test_whole_results_are_rated_as_the_arena_rates_them():
    data = csv_of([*random_rows(300), *[("unbeaten", "a", "left", "")] * 12])
    arena = standings_of(Fit(Tally().with_battles(row.battle for row in read_battles(data))), Anchor())
    board = board_of(data)
    assert list(board) == list(arena)
    assert all(board[name].items() >= standing.as_fields().items() for name, standing in arena.items())


def test_shares_count_in_the_rating_and_the_win_ratio():
    a = board_of(csv_of([("b", "a", 0.1), ("a", "b", 0.6)] * 50), "b")["a"]
    assert (a["win_ratio"], a["num_wins"], a["num_ties"]) == (pytest.approx(0.75), 100, 0)
    assert a["celo_rating"] == pytest.approx(1000 + 400 * math.log10(3), abs=0.01)
    assert a["win_ratio_standard_error"] == pytest.approx(0.15 / math.sqrt(99))
    assert width(a) < 0.5 * width(board_of(csv_of([("a", "b", 1)] * 75 + [("a", "b", 0)] * 25), "b")["a"])


@pytest.mark.parametrize("dense_limit", [2000, 2])
def test_repeating_a_groups_battles_adds_no_certainty(monkeypatch, dense_limit):
    monkeypatch.setattr(fitting, "_DENSE", dense_limit)
    rows = random_rows(400)
    once, repeated = board_of(csv_of(rows))["a"], board_of(csv_of(rows * 4))["a"]
    assert width(repeated) == pytest.approx(width(once), rel=0.02)
    assert repeated["win_ratio_standard_error"] == pytest.approx(once["win_ratio_standard_error"])
    assert width(board_of(csv_of(rows * 4, "left,right,winner,note"))["a"]) == pytest.approx(width(once) / 2, rel=0.02)


def test_one_group_does_not_look_certain():
    rows = random_rows(100)
    assert board_of(csv_of([(*row[:3], "all") for row in rows])) == board_of(csv_of(rows))


def test_the_command_shows_the_controlled_rate_and_says_what_it_could_not_use(tmp_path):
    rows = [("a", "b", 0.9, 1, 150, 100), ("b", "a", 0.1, 2, 100, 150), ("a", "b", 0.1, 3, 50, 100)] * 10
    file = tmp_path / "battles.csv"
    file.write_bytes(csv_of([*rows, ("a", "b", 1, 3, "long", 9)], "left,right,winner,group,left_length,right_length"))
    done = Shell(tmp_path / "no-stack")("leaderboard", "--from", file)
    assert "AT EQUAL LENGTH" in done.stdout
    won, controlled = (float(cell.rstrip("%")) for cell in done.stdout.splitlines()[1].split()[-2:])
    assert (won, controlled) == (64.5, pytest.approx(53, abs=2))
    assert ("(it has 3)" in done.stderr, "leave out row 32" in done.stderr) == (True, True)


def test_alpaca_evals_published_figures_are_reproduced(outside_data):
    board = board_of(gzip.decompress((outside_data / "judging" / "alpacaeval.csv.gz").read_bytes()))
    with (outside_data / "judging" / "alpacaeval-published.csv").open() as file:
        published, distances = list(csv.DictReader(file)), []
    for row in published:
        ours = board[row["model"]]
        assert 100 * ours["win_ratio"] == pytest.approx(float(row["win_rate"]), abs=0.02)
        assert 100 * ours["win_ratio_standard_error"] == pytest.approx(float(row["standard_error"]), rel=0.1)
        distances.append(abs(100 * ours["length_controlled_win_rate"] - float(row["length_controlled_win_rate"])))
    assert len(distances) == 33
    assert np.mean(distances) < 1.5


def test_arena_hards_repeated_prompts_double_the_intervals(outside_data):
    data = (outside_data / "judging" / "arena-hard.jsonl").read_bytes()
    ungrouped = json.dumps([json.loads(line) | {"question_id": None} for line in data.splitlines()]).encode()
    baseline = "claude-3-haiku-20240307"
    clustered, plain = board_of(data, baseline), board_of(ungrouped, baseline)
    assert [one["celo_rating"] for one in clustered.values()] == [one["celo_rating"] for one in plain.values()]
    ratios = [width(clustered[name]) / width(plain[name]) for name in plain if name != baseline]
    assert ratios == pytest.approx([1.93] * 4, abs=0.1)
