import random
from collections import Counter

import numpy as np
import pytest

from benchmarks import retirement as simulation
from modelyard.domain.arena.pairing import choose_pair
from modelyard_arena.bradley_terry import ELO, Fit
from modelyard_arena.retirement import RetirementCandidate, Rules, is_clear, plan_retirement
from tests.arena.simulation import results, tally_of

RULES = Rules(top=2, max_battles=10_000)
LEADERS = results("first", "second", 5200, 4800)


def plan(*groups, rules=RULES, candidates=None):
    fit = Fit(tally_of(*groups)) if groups else None
    return plan_retirement(candidates or list(map(RetirementCandidate, fit.tally.names)), fit, rules)


def leaving(*groups, **options):
    return [one.submission_id for one in plan(*groups, **options) if not one.spared_as]


def test_a_clear_loser_goes_after_few_battles_and_the_reason_has_the_figures():
    [retired] = plan(LEADERS, results("weak", "second", 25, 75))
    assert retired.submission_id == "weak"
    assert "clearly outside the top 2 after 100 battles: number 2, second, is ahead by 190.8 points" in retired.reason
    assert leaving(LEADERS, results("unlucky", "second", 42, 58)) == []
    assert leaving(LEADERS, results("weak", "second", 25, 75), rules=Rules(3, 10_000)) == []


def test_a_model_that_never_wins_goes_too():
    assert leaving(LEADERS, results("broken", "second", losses=30)) == ["broken"]


def test_a_close_case_is_decided_on_its_estimate_at_the_maximum():
    assert leaving(LEADERS, results("close", "second", 2995, 3005)) == []
    [retired] = plan(LEADERS, results("close", "second", 4995, 5005))
    assert (retired.submission_id, "10,000 of at most 10,000 battles" in retired.reason) == ("close", True)


def test_a_newcomers_lucky_start_pushes_nobody_out():
    assert leaving(LEADERS, results("lucky", "first", 14, 6)) == []


def test_groups_that_never_met_are_not_compared():
    assert leaving(LEADERS, results("x", "y", 9000, 1000)) == []


def test_the_spared_are_named_and_stay():
    candidates = [
        RetirementCandidate("first"),
        RetirementCandidate("second"),
        RetirementCandidate("weak", spared_as="pinned"),
    ]
    [one] = plan(LEADERS, results("weak", "second", 25, 75), candidates=candidates)
    assert (one.submission_id, one.spared_as) == ("weak", "pinned")


def test_the_lifetime_ends_the_worst_first_and_leaves_two_that_can_battle():
    rules, groups = Rules(5, 10_000, max_lifetime=3600), (LEADERS, results("third", "second", 45, 55))
    candidates = [RetirementCandidate(name, age=7200) for name in ("first", "second", "third", "quiet")]
    candidates += [
        RetirementCandidate("scorer", 7200, battles=False),
        RetirementCandidate("young-scorer", 10, battles=False),
    ]
    assert leaving(*groups, rules=rules, candidates=candidates) == ["quiet", "scorer", "third"]
    oldest = plan(
        rules=rules,
        candidates=[RetirementCandidate("a", 7200), RetirementCandidate("b", 9000), RetirementCandidate("c")],
    )[0]
    assert oldest.submission_id == "b"
    assert oldest.reason == "It has served for 2.5 h, with 0 battles, and the maximum lifetime is 60 min."
    assert leaving(LEADERS, rules=Rules(1, 100)) == []


@pytest.mark.slow
def test_looking_after_every_battle_rarely_finds_a_lead_that_is_not_there():
    battles = np.arange(1, 10_001)
    shares = np.cumsum(np.random.default_rng(0).random((400, len(battles))) < 0.5, axis=1) / battles
    leads, errors = 4 * ELO * (shares - 0.5), 2 * ELO / np.sqrt(battles)
    assert is_clear(leads, errors).any(axis=1).mean() <= 0.25
    assert (leads > 1.645 * errors).any(axis=1).mean() > 0.4


def test_pairing_favours_the_least_certain_on_either_side():
    chance, standard_errors = random.Random(0), {"new": None, "young": 20, "old": 5, "older": 4}
    pairs = [choose_pair(standard_errors, chance) for _ in range(4000)]
    left, right = Counter(one for one, _ in pairs), Counter(one for _, one in pairs)
    assert all(one != other for one, other in pairs)
    assert [name for name, _ in (left + right).most_common()] == list(standard_errors)
    assert abs(left["new"] - right["new"]) < 200


@pytest.mark.slow
def test_the_simulation_spends_fewer_battles_than_the_fixed_rule():
    ours, _, _, fixed, _, _ = simulation.compare(seed=0, candidates=40)
    assert ours < 0.7 * fixed
