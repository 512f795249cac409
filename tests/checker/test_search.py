"""The profile's arithmetic, load and search, on a simulated clock."""

import json

import pytest

from modelyard.domain.submissions.events import LatencyLevel
from modelyard_checker.profiling.curve import levels_of, throughput_at
from modelyard_checker.profiling.result import profile_of
from modelyard_checker.profiling.search import Budget
from tests.checker import simulation as sim
from tests.checker.simulation import TARGET, AtArrival, Sharing, simulate

engines = pytest.mark.parametrize("kind", [AtArrival, Sharing])


def test_the_figure_is_that_of_the_old_system(outside_data):
    old = json.loads((outside_data / "profile-curve.json").read_text())
    assert throughput_at([LatencyLevel(**level) for level in old["latencies"]], 3.7) == old["throughput_3p7s"]
    for level in old["latencies"]:
        assert sim.recorded(level["batch_size"]) == pytest.approx(level["latency_mean"], abs=1e-4)


@pytest.mark.parametrize(("target", "figure"), [(1.9, None), (2, 0.5), (3, 1.0), (3.7, 1.19), (8, 0.88), (8.1, None)])
def test_the_figure_is_interpolated_and_never_extrapolated(target, figure):
    assert throughput_at(levels_of({7: [8], 1: [2], 5: [4]}), target) == figure


def test_a_level_has_the_mean_the_percentiles_and_the_throughput_of_its_requests():
    assert levels_of({8: [1, 2, 3, 4, 10]}) == [
        LatencyLevel(batch_size=8, throughput=2, latency_mean=4, latency_p50=3, latency_p90=7.6)
    ]


@pytest.mark.slow
@engines
@pytest.mark.parametrize(("curve", "requests"), sim.CASES)
def test_the_search_lands_within_5_percent_in_95_percent_of_seeds(kind, curve, requests):
    assert sim.share_within_5_percent(kind, curve, 100, requests=requests) >= 0.95


@engines
def test_only_requests_that_had_their_level_throughout_are_timed(kind):
    plan = [1, 40, 10, 11]

    def choose(timings, current, left):
        return next((level for level in plan if len(timings.get(level, ())) < 15), None)

    levels, _ = simulate(kind(sim.straight, 0, noise=1e-6), choose=choose)
    assert {level.batch_size: level.latency_mean for level in levels} == pytest.approx(
        {level: sim.straight(level) for level in plan}, rel=1e-4
    )


def test_a_level_that_is_cut_short_does_not_favour_its_quick_requests():
    def choose(timings, current, left):
        return 50 if len(timings.get(50, ())) < 10 else None

    means = [simulate(AtArrival(sim.straight, seed, 0.2), choose=choose)[0][1].latency_mean for seed in range(30)]
    assert sum(means) / 30 == pytest.approx(sim.straight(50), rel=0.03)


@engines
@pytest.mark.parametrize("budget", [{"requests": 45}, {"seconds": 12}, {"concurrency": 10}], ids=str)
def test_each_budget_bounds_it(kind, budget):
    engine = kind(sim.straight, 0)
    levels, seconds = simulate(engine, **budget)
    [(name, limit)] = budget.items()
    assert limit / 2 < {"requests": engine.requests, "seconds": seconds, "concurrency": engine.most}[name] <= limit
    assert (len(levels) > 1, throughput_at(levels, TARGET), engine.in_flight) == (True, None, 0)


def test_it_stops_once_the_figure_is_known():
    engine = Sharing(sim.recorded, 0)
    levels, _ = simulate(engine, requests=5000)
    assert throughput_at(levels, TARGET) == pytest.approx(1.2, abs=0.03)
    assert engine.requests < 300


def test_an_engine_that_is_too_slow_for_one_request_gets_only_two():
    engine = Sharing(lambda in_flight: 6.5 * in_flight, 0)
    assert ([level.batch_size for level in simulate(engine)[0]], engine.requests) == ([1], 2)


@pytest.mark.parametrize(
    ("timings", "fault", "why"),
    [
        ({}, None, "No request ended within the profile's 30 s."),
        ({}, "It crashed.", "It crashed."),
        ({1: [6.5]}, None, "A single request takes 6.5 s, which is over the target of 3.7 s."),
        ({1: [1], 4: [2]}, None, "30 s and 100 requests reach no further."),
        ({1: [1], 8: [2]}, None, "sends no more at once."),
        ({1: [1], 4: [2]}, "It crashed.", "takes 2 s, under the target of 3.7 s. It crashed."),
    ],
)
def test_a_profile_without_a_figure_says_why(timings, fault, why):
    profile = profile_of(timings, TARGET, Budget(30, 100, 8), fault)
    assert (profile.throughput_3p7s, len(profile.latencies or ())) == (None, len(timings))
    assert profile.reason.endswith(why)
