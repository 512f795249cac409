"""Failures, teardowns and kills, on a stack of real processes."""

import os
import signal

from tests.support.models import load_weights, save_weights, tiny_llama
from tests.support.waiting import wait_for


def submit(shell, repo):
    return shell.client.submit({"model_repo": repo})


def events(record):
    return [event["event"] for event in record["events"]]


def test_a_failure_in_mid_upload_names_its_cause_and_leaves_nothing(shell, hub, tmp_path):
    weights = load_weights(tiny_llama(tmp_path))
    weights["model.layers.1.mlp.up_proj.weight"][0, 0] = float("nan")
    save_weights(tmp_path, weights, shards=3)
    hub.add("test/diverged", tmp_path)
    done = shell("submit", "test/diverged", "--wait", status=1)
    record = shell.json("status", done.stdout.strip())
    assert (record["status"], record["error"]["stage"]) == ("failed", "upload")
    assert "up_proj" in record["error"]["message"]
    assert f"{record['error']['message']}\nHint: {record['error']['hint']}" in done.stderr
    wait_for(lambda: shell.remains() == [])


def test_teardown_in_mid_upload(shell, hub, new_repo):
    hub.hold_weights()
    submission_id = submit(shell, new_repo("test/cut-short"))
    wait_for(lambda: hub.held)
    shell("teardown", submission_id, "--wait")
    assert shell.remains() == []
    assert events(shell.client.record(submission_id)) == ["submitted", "teardown_requested", "torndown"]


def test_teardown_races_a_stalled_deployer(shell, orders, new_repo):
    orders.give("test-raced_v1", "slow")
    submission_id = submit(shell, new_repo("test/raced"))
    wait_for(lambda: orders.running(submission_id))
    deployer = shell.pids()["deployer"]
    os.kill(deployer, signal.SIGSTOP)
    try:
        shell("teardown", submission_id, "--wait")
        orders.lift(submission_id, "slow")
    finally:
        os.kill(deployer, signal.SIGCONT)
    shell.until(submit(shell, new_repo("test/after-the-race")), status="deployed")
    assert (orders.running(submission_id), len(orders.starts(submission_id))) == ([], 1)
    assert "deployed" not in events(shell.client.record(submission_id))


def test_one_submission_outlasts_kill_9_of_each_worker_in_the_middle_of_its_stage(shell, hub, orders, new_repo):
    submission_id = "test-survivor_v1"
    hub.hold_weights()
    orders.give(submission_id, "slow")
    orders.give(submission_id, "hang")
    submit(shell, new_repo("test/survivor"))

    wait_for(lambda: hub.held)
    shell.kill("uploader")
    hub.release_weights()

    engine = wait_for(lambda: orders.running(submission_id))
    shell.kill("deployer")
    orders.lift(submission_id, "slow")

    wait_for(lambda: any(len(request["prompt"]) > 1 for request in orders.requests(submission_id)))
    shell.kill("checker")
    orders.lift(submission_id, "hang")
    shell.kill("gateway")
    assert events(shell.until(submission_id, stage="serving")) == [
        "submitted",
        "uploaded",
        "deployed",
        "checked",
        "profiled",
        "scored",
    ]
    assert orders.running(submission_id) == engine

    # A stopped engine does not end on SIGTERM, which keeps the reaper in its stage.
    os.kill(*engine, signal.SIGSTOP)
    shell.client.teardown(submission_id)
    wait_for(lambda: list(shell.files.root.glob("engines/*/*/*/stopped")))
    shell.kill("reaper")
    os.kill(*engine, signal.SIGCONT)
    shell.until(submission_id, status="torndown")
    assert (orders.running(submission_id), shell.remains()) == ([], [])
    taken_over = [line for line in shell.client.record(submission_id)["logs"] if "stopped answering" in line["entry"]]
    assert len(taken_over) == 4


def test_an_upload_outlasts_kill_9_of_both_servers(shell, hub, new_repo):
    hub.hold_weights()
    submission_id = submit(shell, new_repo("test/serverless"))
    wait_for(lambda: hub.held)
    shell.kill("nats")
    shell.kill("minio")
    hub.release_weights()
    shell.until(submission_id, status="deployed")
