import json

import pytest

from modelyard.settings import Settings
from modelyard_checker.conversations import conversations
from modelyard_checker.report import Outcome, report_of
from modelyard_checker.stress import load_for


def test_percentiles_are_interpolated_and_a_failure_counts_with_its_time():
    report = report_of([Outcome(2), Outcome(1), Outcome(20, "timeout"), Outcome(4), Outcome(3)], rounds=2)
    assert list(report.percentiles) == ["5", "10", "20", "30", "40", "50", "60", "70", "80", "90", "95", "99"]
    assert [report.percentiles[name] for name in ("5", "50", "90")] == pytest.approx([1.2, 3, 13.6])
    assert (report.requests, report.failures, report.mean, report.rounds) == (5, 1, 6, 2)


def test_one_request_is_every_percentile():
    assert set(report_of([Outcome(1.5)], 1).percentiles.values()) == {1.5}


def test_figures_are_those_of_the_old_system(outside_data):
    rounds = json.loads((outside_data / "stress-rounds.json").read_text())
    assert len(rounds) == 3
    for old in rounds:
        report = report_of([*map(Outcome, old["healthy_s"]), *(Outcome(s, "failed") for s in old["failed_s"])], 1)
        assert report.percentiles == pytest.approx(old["percentiles"], rel=1e-12)
        assert (report.mean, report.failures) == (pytest.approx(old["mean"], rel=1e-12), len(old["failed_s"]))


def test_the_load_follows_the_runtime_unless_it_is_set():
    assert (load_for("process", Settings()), load_for("kserve", Settings())) == ((5, 120), (30, 20))
    assert load_for("process", Settings(stress_requests=9, stress_timeout=2)) == (9, 2)
    assert load_for("kserve", Settings(), only_adapter_is_new=True).requests == 6
    assert load_for("kserve", Settings(stress_requests=9), only_adapter_is_new=True).requests == 9


def test_conversations_differ_and_a_full_round_has_long_ones():
    chats = conversations(30, 1024)
    lengths = [sum(len(message.message.split()) for message in chat.chat_history) for chat in chats]
    assert len({chat.model_dump_json() for chat in chats}) == 30
    assert max(lengths[:5]) < 30
    assert max(lengths) > 1024
