import numpy as np
import pytest
from scipy import stats

from modelyard.domain.evaluations.evaluation import Requirement
from modelyard.statistics.looks import RISK, looks
from modelyard.statistics.race import Observed, decide
from tests.shared.statistics.simulation import EQUAL_MODELS, alpaca_eval, exact_false_winners, raced, replay, verdicts

BETTER, NOT_WORSE = Requirement(kind="better"), Requirement(kind="not-worse", margin=0.05)


def played(truth, measure="share", stored=None, **options):
    """Observes only what it is asked for, as the evaluator does. Gives the last decision and what was stored."""
    total = max(len(one.values) for one in truth.values())
    seen = {name: (stored or {}).get(name, Observed()) for name in truth}
    while not (decision := decide(seen, baseline="base", measure=measure, total=total, **options)).stop:
        assert "base" in decision.racing
        assert (decision.winner, bool(decision.requirement_met)) == (None, False)
        for name in decision.racing:
            if len(seen[name].values) < decision.take:
                seen[name] = Observed(*(column[: decision.take] for column in truth[name]))
    return decision, seen


def judged(**shares):
    return {"base": Observed()} | {name: Observed(values) for name, values in shares.items()}


@pytest.mark.parametrize(
    ("total", "expected"),
    [(1, [1]), (32, [32]), (33, [16, 33]), (128, [16, 32, 64, 128]), (805, [16, 32, 64, 128, 256, 512, 805])],
)
def test_looks_double_and_share_the_risk(total, expected):
    examples, risks = zip(*looks(total), strict=True)
    assert (list(examples), sum(risks)) == (expected, pytest.approx(RISK))


@pytest.mark.parametrize("total", [1, 5, 6, 9, 17, 30])
def test_the_exact_chance_of_a_false_winner_on_few_wins_and_losses(total):
    wins = np.arange(total + 1)
    is_named = [raced(1.0 * (np.arange(total) < [[0], [count]]))[0].winner is not None for count in wins]
    assert stats.binom.pmf(wins, total, 0.5) @ is_named == pytest.approx(exact_false_winners(total))
    assert any(is_named) == (total > 5)


@pytest.mark.parametrize("judge_all", [False, True])
def test_the_exact_chance_of_a_false_winner_over_all_looks(judge_all):
    assert 0.04 < max(exact_false_winners(total, judge_all) for total in [*range(1, 130), 805, 4096]) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("kind", EQUAL_MODELS)
@pytest.mark.parametrize(("models", "total", "seeds"), [(2, 30, 400), (2, 256, 200), (9, 64, 60)])
def test_equal_models_rarely_have_a_winner(kind, models, total, seeds):
    (measure, draw), chance = EQUAL_MODELS[kind], np.random.default_rng(1)
    named = sum(raced(draw(chance, (models, total)), measure)[0].winner is not None for _ in range(seeds))
    # With two models the true rate is near its limit, so this allows for the simulation's own error.
    assert named <= stats.binom.ppf(0.95, seeds, 0.05)


def test_two_equal_leaders_rarely_have_a_winner_after_the_others_are_dropped():
    chance = np.random.default_rng(1)
    races = [raced(verdicts(chance, [0.5, 0.8, 0.8, 0.2, 0.3], 128))[0] for _ in range(150)]
    assert np.mean([race.winner is not None for race in races]) <= 0.05
    assert all(race.examples[3] < 128 for race in races)


@pytest.mark.parametrize("rates", [[0.5, 0.8], [0.5, 0.85, 0.4, 0.3], [0.5, 0.15, 0.2]])
def test_a_clear_winner_is_named_on_30_conversations(rates):
    chance = np.random.default_rng(1)
    assert np.mean([raced(verdicts(chance, rates, 30))[0].winner == np.argmax(rates) for _ in range(100)]) >= 0.9


def test_replaying_alpaca_eval_finds_the_best_with_few_judgments(outside_data):
    shares = alpaca_eval(outside_data / "judging")
    used, regret, candidates_regret, _ = np.array([replay(shares, 16, seed) for seed in range(5000, 5100)]).T
    assert used.mean() <= 0.15
    assert min(np.mean(regret <= 0.02), np.mean(candidates_regret <= 0.02)) >= 0.97


def test_the_result_has_rates_ranks_and_who_is_ahead():
    truth = judged(poor=[0] * 128, good=[1, 1, 1, 0.5] * 32, fair=[1, 1, 0.5, 0] * 32)
    decision, _ = played(truth)
    assert (decision.reason, decision.winner, decision.racing) == ("winner", "good", [])
    assert [(name, one.rank, one.win_rate) for name, one in decision.models.items()] == [
        ("good", 1, 0.875),
        ("fair", 2, 0.625),
        ("base", 3, 0.5),
        ("poor", 4, 0),
    ]
    poor, good = decision.models["poor"], decision.models["good"]
    assert (poor.examples, poor.dropped_early, poor.behind) == (16, True, ["good", "fair", "base"])
    assert (good.examples, good.dropped_early, good.behind) == (32, False, [])
    assert 0.7 < good.win_rate_interval[0] < 0.875 < good.win_rate_interval[1] < 1

    everything, _ = played(truth, judge_all=True)
    assert everything.winner == "good"
    assert {(one.examples, one.dropped_early) for one in everything.models.values()} == {(128, False)}


def test_identical_models_stop_within_the_tolerance_and_have_no_winner():
    truth = judged(a=[0.5] * 4096, b=[0.5] * 4096)
    stops = [played(truth, tolerance=tolerance)[0] for tolerance in (0.2, 0.02, 0)]
    assert [(one.reason, one.take, one.winner) for one in stops] == [
        ("tolerance", 16, None),
        ("tolerance", 256, None),
        ("no_more_examples", 4096, None),
    ]


def test_siblings_that_always_beat_the_baseline_are_told_apart_by_their_own_numbers():
    sizes = np.random.default_rng(1).integers(10, 2000, 30)
    rates = {"base": 2, "early": 1.02, "late": 1.01}
    truth = {name: Observed(rate * sizes, sizes, sizes) for name, rate in rates.items()}
    bits, _ = played(truth, "bits")
    assert (bits.winner, list(bits.models)) == ("late", ["late", "early", "base"])
    assert {name: one.bits_per_byte for name, one in bits.models.items()} == pytest.approx(rates)
    assert [one.win_rate for one in bits.models.values()] == [1, 1, 0.5]
    scores, _ = played(truth, "score")
    assert (scores.winner, scores.models["base"].bits_per_byte) == ("base", None)


def test_a_model_that_was_dropped_on_easy_examples_does_not_look_better_for_it():
    hardness, wobble = np.repeat([1.0, 5.0], [16, 48]), np.tile([0.1, -0.1], 32)
    bits = {"base": hardness, "twin": hardness + wobble, "worse": hardness + 0.5}
    decision, _ = played({name: Observed(row, (), [1] * 64) for name, row in bits.items()}, "bits")
    worse = decision.models["worse"]
    assert (worse.examples, worse.bits_per_byte) == (16, pytest.approx(4.5))


def test_winning_most_examples_with_a_worse_mean_is_no_win():
    decision, _ = played({"base": Observed([0] * 30), "a": Observed([1] * 29 + [-100])}, "score")
    assert (decision.winner, decision.models["a"].behind, decision.models["base"].behind) == (None, [], [])


def test_what_is_missing_is_left_out():
    decision, _ = played(judged(a=[1, None, 1] * 10, silent=[None] * 30))
    a, silent = decision.models["a"], decision.models["silent"]
    assert (decision.winner, a.examples, a.win_rate, decision.taken["a"]) == ("a", 20, 1, 30)
    assert (silent.rank, silent.examples, silent.behind) == (3, 0, [])
    assert (silent.win_rate, silent.win_rate_interval) == (None, None)

    unscored = {"base": Observed([None] * 30), "a": Observed([1] * 30), "b": Observed([float("-inf"), 0] * 15)}
    decision, _ = played(unscored, "score")
    assert (decision.winner, decision.models["a"].win_rate, decision.models["b"].examples) == (None, None, 15)


def test_lengths_are_those_of_the_same_examples():
    truth = {"base": Observed((), [100] * 30), "a": Observed([0.9, 0.9, 0.1] * 10, [150, 150, 50] * 10)}
    result = played(truth)[0].models["a"]
    assert (result.win_rate, result.length_controlled_win_rate) == pytest.approx((0.633, 0.53), abs=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_what_is_stored_already_does_not_change_the_decision(seed):
    chance = np.random.default_rng(seed)
    truth = judged(**dict(zip("abcd", verdicts(chance, [0.75, 0.65, 0.3, 0.7], 200), strict=True)))
    fresh, _ = played(truth)
    _, without_d = played({name: one for name, one in truth.items() if name != "d"})
    interrupted = {name: Observed(one.values[: 16 * chance.integers(13)]) for name, one in truth.items()}
    for stored in (without_d, interrupted, truth):
        assert played(truth, stored=stored)[0] == fresh


@pytest.mark.parametrize(
    ("shares", "is_better", "is_not_worse"),
    [
        ([1, 1, 1, 0.5] * 32, True, True),
        ([0.5] * 30, False, True),
        ([0.5] * 8, False, False),
        ([1, 0] * 15, False, False),
        ([0.49] * 2000, False, True),
        ([0.44] * 2000, False, False),
        ([0] * 128, False, False),
        ([None] * 128, False, False),
        ([1, None, None, None] * 32, False, False),
    ],
)
def test_a_requirement_is_met_only_when_it_is_shown(shares, is_better, is_not_worse):
    outcomes = [played(judged(a=shares), requirement=one)[0].requirement_met for one in (BETTER, NOT_WORSE, None)]
    assert outcomes == [is_better, is_not_worse, None]


def test_a_requirement_needs_exactly_one_candidate():
    assert played(judged(a=[1] * 30, b=[0] * 30), requirement=BETTER)[0].requirement_met is False


@pytest.mark.parametrize(("requirement", "rate"), [(BETTER, 0.5), (NOT_WORSE, 0.45)])
def test_a_candidate_at_the_limit_of_a_requirement_rarely_meets_it(requirement, rate):
    chance = np.random.default_rng(1)
    races = [raced(verdicts(chance, [0.5, rate], 128), requirement=requirement)[0] for _ in range(200)]
    assert np.mean([race.is_met for race in races]) <= 0.05
