"""The commands and the examples, against a stack of real processes."""

import json
import sys

from modelyard.parsing.submissions import read_fields, validate
from tests.support.models import tiny_llama
from tests.support.stack import REPOSITORY
from tests.support.waiting import wait_for

EXAMPLES = REPOSITORY / "examples"


def test_inspect_estimates_a_calibration_on_a_file(shell, new_repo, tmp_path):
    (file := tmp_path / "tuning.txt").write_text("How are you?\nWhere am I?\n")
    shown = shell("inspect", new_repo("test/tuned"), "--quantization", "w4a16_gptq", "--calibration", file).stdout
    assert all(text in shown for text in ("2 conversations of tuning-", "on cpu", "of main memory", "are few"))
    [name] = [one["name"] for one in shell.json("datasets", "list") if one["name"].startswith("tuning-")]
    shell("datasets", "remove", name)


def test_a_submissions_life_from_the_command_line(shell, hub, new_repo, tmp_path):
    repo = new_repo("test/life")
    file = tmp_path / "try.yaml"
    file.write_bytes(f"model_repo: https://huggingface.co/{repo}/tree/main\r\nformatter: chatml\r\n".encode("utf-16"))
    assert "LlamaForCausalLM" in shell("inspect", file).stdout
    first = shell("submit", file, "--set", "best_of=2", "--name", "[bold] #1").stdout.strip()
    assert shell("wait", first).stdout == f"{first}  serving\n"
    assert "Stress round 1: 5 requests, 0 failed" in shell("logs", first, "--follow").stdout

    record = shell.json("status", first)
    assert (record["stage"], record["quantization"], record["best_of"]) == ("serving", "fp8", 2)
    assert [event["event"] for event in shell.json("events", first)] == [
        "submitted",
        "uploaded",
        "deployed",
        "checked",
        "profiled",
        "scored",
    ]
    assert f"{first}  deployed  serving" in shell("list", "--status", "deployed").stdout
    talk = shell("chat", first, "--show-prompt", input="one\ntwo\n")
    assert talk.stdout == "reply 1\nreply 1\n"
    assert "reply 1<|im_end|>\n<|im_start|>user\ntwo" in talk.stderr

    shell("alias", "prod", first)
    talk = shell("chat", "prod", input="one\n/retry\n/scores\n/reset\ntwo\n/prompt\n/quit\nthree\n")
    assert (talk.stdout, "-1.000  'reply 0'" in talk.stderr) == ("reply 1\n" * 3, True)
    assert ("user\ntwo" in talk.stderr, "user\none" in talk.stderr) == (True, False)

    copied = validate(read_fields(shell("status", first).stdout.encode()))
    assert (copied.model_name, copied.formatter.model_dump()) == ("[bold] #1", record["formatter"])

    downloads = hub.downloads
    new_repo(repo)
    again = shell.json(
        "resubmit", first, "--same-revision", "--set", "temperature=0.5", "--alias", "prod", "--until", "serving"
    )
    assert shell.json("alias") == {"prod": again["submission_id"]}
    assert (again["submission_id"], again["commit"], again["replay_of"]) == ("test-life_v2", record["commit"], first)
    assert (again["generation_params"]["temperature"], again["best_of"]) == (0.5, 2)
    assert again["artifact"] == record["artifact"] | {"reused": True}
    assert hub.downloads == downloads

    shell("deactivate", first, "--reason", "lost")
    assert "takes no chats" in shell("chat", first, "hi", status=1).stderr
    shell.until(first, status="torndown")
    assert shell("chat", "test-life_v2", "hi").stdout == "reply 1\n"
    for command in ("cleanup", "sweep"):
        assert shell.json(command, "--dry-run") == {"chores": [], "unknown": [], "problems": []}
    assert all(finding["ok"] for finding in shell.json("doctor"))


def test_a_private_repo_is_read_with_a_sent_token_or_a_stored_credential(shell, hub, tmp_path, monkeypatch):
    hub.add("team/private", tiny_llama(tmp_path), token="hf_secret")
    assert "team/private" in shell("inspect", "team/private", status=1).stderr
    monkeypatch.setitem(shell.environment, "HF_TOKEN", "hf_secret")
    submission_id = shell("submit", "team/private", "--send-token", "--wait").stdout.strip()
    shell("teardown", submission_id, "--wait")
    assert "Hub token" in shell.json("events", submission_id)[-1]["body"]["removed"]

    shell("credentials", "add", "ours", "--org", "team", input="hf_secret\n")
    assert shell.json("credentials", "list") == {"ours": {"organizations": ["team"], "developers": ["admin"]}}
    assert shell.json("inspect", "team/private")["accepted"]
    shell("credentials", "remove", "ours")
    written = [*shell.files.logs.iterdir(), *shell.files.root.glob("nats/jetstream/*/streams/MODELYARD*/msgs/*")]
    assert not [file for file in written if b"hf_secret" in file.read_bytes()]


def test_the_example_of_a_bare_nats_client(shell, new_repo):
    def publish(submission_id, body, status):
        script = 'eval "$(modelyard env)" && exec "$@"'
        command = [sys.executable, EXAMPLES / "publish_event.py", submission_id, json.dumps(body)]
        return shell.run("sh", "-c", script, "sh", *command, status=status)

    said = publish("my_own-id", {"model_repo": new_repo("test/bare")}, 0).stdout
    assert [line.split()[0] for line in said.splitlines()] == ["submitted", "uploaded", "deployed", "checked"]
    assert "taken" in publish("my_own-id", {"model_repo": "test/other"}, 2).stderr
    assert (
        "generation_params.top_p" in publish("bad", {"model_repo": "a/b", "generation_params": {"top_p": 7}}, 1).stdout
    )
    assert shell.json("status", "bad")["error"]["code"] == "invalid_submission"


def test_the_example_of_replay(shell, new_repo):
    failed = [shell.until(shell.client.submit({"model_repo": f"test/late-{n}"}), status="failed") for n in (1, 2)]
    other = shell.client.submit({"model_repo": new_repo("test/other-cause"), "revision": "no-such-branch"})
    assert shell.until(other, status="failed")["error"]["code"] != failed[0]["error"]["code"]
    for record in failed:
        new_repo(record["model_repo"])
    replay = [EXAMPLES / "replay.sh", failed[0]["error"]["code"], "--set", "best_of=4"]
    assert shell.run(*replay).stdout.splitlines() == [
        "test-late-1_v1 -> (dry run)",
        "test-late-2_v1 -> (dry run)",
        "test-late-1_v1 -> test-late-1_v2",
        "test-late-2_v1 -> test-late-2_v2",
    ]
    assert [record["best_of"] for record in shell.client.records(status="deployed")] == [4, 4]
    assert shell.run(*replay).stdout == ""


def test_the_example_of_scaling_shares_the_queue_and_runs_no_job_twice(shell, hub, new_repo):
    repos = [new_repo(f"test/batch-{n}") for n in range(4)]
    before = len(hub.downloads)
    hub.hold_weights()
    script = shell.start(EXAMPLES / "scale_uploader.sh", *repos)
    # Each uploader has one slot, so two downloads at once are two uploaders.
    wait_for(lambda: len(hub.downloads) == before + 2)
    hub.release_weights()
    output = script.communicate(timeout=120)[0]
    assert (script.returncode, output.count(" deployed ")) == (0, 4), output
    assert len(hub.downloads) == before + 4
    for record in shell.client.records(status="deployed"):
        entries = [line["entry"] for line in shell.client.record(record["submission_id"])["logs"]]
        assert sum(entry.startswith("Accepted") for entry in entries) == 1
    assert [worker["service"] for worker in shell.client.workers()].count("uploader") == 1
