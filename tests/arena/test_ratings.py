import csv
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.domain.arena.battles import Battle
from modelyard.parsing.battles import read_battles
from modelyard_arena import bradley_terry as fitting
from modelyard_arena.bradley_terry import Fit
from modelyard_arena.standings import Anchor, standings_of
from modelyard_arena.tally import Tally
from tests.arena.simulation import results, simulated, tally_of


def rated(*groups, anchor=None, live=()):
    return standings_of(Fit(tally_of(*groups)), anchor or Anchor(), live)


def test_two_models_differ_by_the_odds_of_their_scores_with_a_tie_as_half_a_win():
    board = rated(results("b", "a", wins=10, losses=50, ties=20), results("a", "b", ties=20))
    assert list(board) == ["a", "b"]
    assert board["a"].rating - board["b"].rating == pytest.approx(400 * math.log10(70 / 30), abs=0.01)
    assert board["a"].rating + board["b"].rating == pytest.approx(2000)
    fields = board["a"].as_fields()
    assert [fields[name] for name in ("num_battles", "num_wins", "num_ties", "win_ratio")] == [100, 50, 40, 0.7]


def test_an_anchor_has_its_rating_exactly_and_moves_no_difference():
    groups = results("a", "b", 60, 40), results("b", "c", 55, 45)
    free, anchored = rated(*groups), rated(*groups, anchor=Anchor("c", 1250))
    assert (anchored["c"].rating, anchored["c"].margin) == (1250, 0)
    assert anchored["a"].rating - 1250 == pytest.approx(free["a"].rating - free["c"].rating, abs=0.02)
    assert anchored["a"].margin > anchored["b"].margin > 0
    assert rated(*groups, anchor=Anchor("nobody", 1000)) == free


def test_differences_match_the_published_strengths(outside_data):
    rows = list(read_battles((outside_data / "battles" / "llmfao.csv").read_bytes()))
    board = rated([row.battle for row in rows if row.battle])
    with (outside_data / "battles" / "llmfao-bradley-terry.csv").open() as file:
        published = {row["model"]: 400 * math.log10(float(row["strength"])) for row in csv.DictReader(file)}
    assert (len(rows), set(board)) == (8931, set(published))
    assert np.ptp([board[name].rating - rating for name, rating in published.items()]) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("ties", [0, 0.4])
@pytest.mark.parametrize(("models", "battles", "anchor"), [(20, 4000, None), (20, 4000, "0"), (5, 250, None)])
def test_intervals_cover_the_truth_95_times_in_100(ties, models, battles, anchor):
    chance, covered = np.random.default_rng(1), []
    for _ in range(500):
        truth = chance.normal(0, 60, models)
        board = standings_of(Fit(simulated(truth, battles, chance, ties)), Anchor(anchor, 0))
        truth -= truth[0] if anchor else truth.mean()
        covered += [abs(one.rating - truth[int(name)]) <= one.margin for name, one in board.items() if name != anchor]
    assert 0.93 <= np.mean(covered) <= 0.97


def test_what_cannot_be_known_is_null_or_has_a_wide_interval():
    board = rated(
        results("a", "b", 500, 500),
        results("new", "a", wins=3),
        results("unbeaten", "a", wins=20),
        results("hopeless", "b", losses=1000),
        results("drawn", "a", ties=12),
        results("x", "y", 30, 30),
        anchor=Anchor("a"),
    )
    assert [(board[name].rating, board[name].unrated) for name in ("new", "x")] == [(None, "few"), (None, "unlinked")]
    assert 1500 < board["unbeaten"].rating < 1800
    assert -500 < board["hopeless"].rating < 0
    assert min(board["unbeaten"].margin, board["hopeless"].margin) > 300
    assert board["drawn"].margin > 50
    assert board["b"].rating == 1000


def test_the_rated_group_is_the_one_that_is_serving():
    groups = results("old-1", "old-2", 500, 500), results("a", "b", 20, 10)
    assert [name for name, one in rated(*groups).items() if one.rating] == ["old-1", "old-2"]
    assert [name for name, one in rated(*groups, live={"a", "b"}).items() if one.rating] == ["a", "b"]


def test_a_chain_of_models_that_never_lost_to_the_next_stays_in_bounds():
    board = rated(*(results(str(n), str(n + 1), wins=1000) for n in range(30)))
    ratings = [one.rating for one in board.values() if one.rating is not None]
    assert ratings == sorted(ratings, reverse=True)
    assert 0 < len(ratings) < 31
    assert all(-1000 <= rating <= 3000 for rating in ratings)


_COUNTS = st.sampled_from([0, 0, 1, 7, 5000])


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 7), _COUNTS, _COUNTS, _COUNTS), min_size=1, max_size=14))
def test_any_results_give_finite_figures(rows):
    table = np.array([(first, (first + step) % 8, wins + 1, *rest) for first, step, wins, *rest in rows])
    used, pairs = np.unique(table[:, :2], return_inverse=True)
    tally = Tally().with_counts(tuple(map(str, used)), pairs.reshape(-1, 2), table[:, 2:])
    for one in standings_of(Fit(tally), Anchor()).values():
        assert (one.rating is None) == bool(one.unrated)
        assert one.rating is None or (abs(one.rating - 1000) <= 2000 and 0 < one.margin < math.inf)


def test_sparse_algebra_gives_the_same_figures(monkeypatch):
    chance = np.random.default_rng(2)
    tally = simulated(chance.normal(0, 50, 60), 20_000, chance, ties=0.2, reach=5)
    dense = standings_of(Fit(tally), Anchor())
    monkeypatch.setattr(fitting, "_DENSE", 10)
    assert standings_of(Fit(tally), Anchor()) == dense


def test_a_tally_is_the_same_in_parts_and_after_packing():
    battles = [Battle("b", "a", "left"), Battle("a", "b", "left"), Battle("ü\n", "b", "tie"), Battle("a", "b", "right")]
    parts = Tally.unpacked(Tally().with_battles(battles[:2]).with_battles([]).with_battles(battles[2:]).packed())
    assert (parts.names, parts.totals.tolist()) == (("b", "a", "ü\n"), [[2, 1, 1], [1, 2, 0], [0, 0, 1]])
    assert parts.counts.tolist() == tally_of(battles).counts.tolist()
