"""Stalled and killed processes. Each test has a stack of its own, so that no other test meets the damage."""

import os
import signal

import pytest

from tests.e2e.test_faults import events, submit
from tests.support.policies import new_bucket, role
from tests.support.stack import Shell
from tests.support.waiting import wait_for


@pytest.fixture
def shell(request, scripted, hub, tmp_path):
    """With the name of a published policy as its parameter, the stack has only those rights in S3."""
    owner, store = None, {}
    if policy := getattr(request, "param", None):
        owner = new_bucket(request.getfixturevalue("minio"))
        store = {"MODELYARD_S3_ENDPOINT": owner.endpoint, "MODELYARD_S3_BUCKET": owner.bucket} | role(owner, policy)
    # These tests wait for the leases of other processes to end, so the lease is short and the clock is the real one.
    with Shell(tmp_path / "home", **scripted, **store, MODELYARD_LEASE="5") as shell:
        if owner:
            shell.s3_access = lambda: owner
        shell.up()
        yield shell
        hub.release_weights()
        shell.tear_everything_down()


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


@pytest.mark.parametrize("shell", ["services"], indirect=True)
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
    (chats := shell.files.root / "chats.jsonl").write_text('{"instruction": "Count.", "output": "one two"}')
    shell("datasets", "add", "chats", chats)
    assert any("/datasets/" in key for key in shell.stored())
    shell.client.remove_dataset("chats")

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
