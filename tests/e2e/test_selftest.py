"""`modelyard selftest`, with engines that fail on demand."""

import pytest

from modelyard import Client, ModelyardError
from modelyard_cli.selftest.outcome import Outcome
from tests.support.models import tiny_llama, tiny_scorer


@pytest.mark.slow
def test_each_step_is_reported_and_a_failure_neither_stops_the_others_nor_leaves_a_model(shell, orders, tmp_path):
    # Blocks of 128 do not fit this width.
    model = tiny_llama(tmp_path / "probe", seed=960, intermediate_size=192)
    scorer = tiny_scorer(tmp_path / "backwards")
    orders.give("local-probe_v2", "tilt", "3")
    steps = [f"--only={step}" for step in ("none", "fp8_block", "w8a8", "scorer", "sleep")]

    # The scripted scorer always prefers the later input.
    report = shell("selftest", "--model", model, "--scorer", scorer, *steps, status=1).stdout

    rows = {cells[0]: cells[1:] for line in report.splitlines() if (cells := line.replace("|", " ").split())}
    results = {"none": "ok", "fp8_block": "skipped", "w8a8": "FAIL", "scorer": "FAIL", "sleep": "ok"}
    assert {step: rows[step][0] for step in results} == results
    assert (rows["runtime"], rows["none"][-2:]) == (["process"], ["0.0000", "100.0%"])
    assert "above the 0.1 that is usual for 8-bit weights" in report
    assert len(orders.starts("local-probe_v3")) == 2
    own = list(shell.client.records(model_repo=str(model)))
    assert {record["status"] for record in own if not record["twin_of"]} == {"torndown"}
    assert [record["latencies"] for record in own] == [None] * len(own)
    assert "modelyard-selftest" not in [dataset["name"] for dataset in shell.client.datasets()]


def test_only_an_admin_submits_for_a_selftest_and_such_a_model_is_kept_from_users(shell, new_repo):
    admin, submission = shell.client, {"model_repo": new_repo("selftest/model")}
    developer = Client(admin.url, admin.create_key("selftest-developer")["key"])
    with pytest.raises(ModelyardError, match="run a selftest"):
        developer.submit(submission, selftest=True)
    with pytest.raises(ModelyardError, match="cannot have an alias"):
        admin.submit(submission | {"alias": "prod"}, selftest=True)

    name = admin.submit(submission, selftest=True)
    shell.until(name, stage="serving")
    with pytest.raises(ModelyardError, match="cannot have an alias"):
        admin.alias("prod", name)
    assert name not in [model["id"] for model in admin.models()] + [row["submission_id"] for row in admin.leaderboard()]
    assert admin.find(submission) is None


@pytest.mark.parametrize(("device", "used", "result"), [("0", 9, "ok"), ("0", 11, "FAIL"), ("cpu", 11, "ok")])
def test_an_engine_must_keep_to_its_reservation_on_a_gpu(device, used, result):
    outcome = Outcome("none", report={"devices": [{"id": device}], "reserved_bytes": 10, "used_bytes": used})
    outcome.check_figures()
    assert outcome.result == result
