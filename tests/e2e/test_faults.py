"""Failures and teardowns, on a stack of real processes."""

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
