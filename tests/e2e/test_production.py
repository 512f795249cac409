"""Rollback, and a full disk, as an operator meets them."""

import os
import pty
import shutil
import subprocess

import pytest

from modelyard import Client, ModelyardError
from tests.support.models import tiny_llama
from tests.support.small_disk import SmallDisk
from tests.support.stack import Shell
from tests.support.waiting import wait_for

HI = {"chat_history": [{"sender": "user", "message": "hi"}]}
RECIPE = ("artifact", "formatter", "generation_params", "quantization", "private")


def on_a_terminal(shell, answer, *arguments):
    ours, theirs = pty.openpty()
    os.write(ours, f"{answer}\n".encode())
    done = subprocess.run([shell.program, *arguments], env=shell.environment, stdin=theirs, stderr=theirs)
    shown = os.read(ours, 4096).decode()
    os.close(ours), os.close(theirs)
    return done.returncode, shown


def test_a_rollback_brings_back_a_checkpoint_whose_folder_was_overwritten(shell, tmp_path):
    folder, client = tiny_llama(tmp_path / "checkpoint", seed=1), shell.client
    good = shell.json("submit", folder, "--alias", "live", "--set", "temperature=0.3", "--wait")
    shutil.rmtree(folder)
    tiny_llama(folder, seed=2)
    bad = shell.json("submit", folder, "--alias", "live", "--replace", "--wait")
    shell.until(good["submission_id"], status="torndown")
    assert bad["artifact"]["uri"] != good["artifact"]["uri"]
    rolled = shell.json("rollback", "live")
    assert client.chat("live", HI)["submission_id"] == rolled["submission_id"] != good["submission_id"]
    good["artifact"]["reused"] = True
    restored = client.record("live")
    assert [restored[key] for key in RECIPE] == [good[key] for key in RECIPE]
    lines = shell("alias", "live", "--history").stdout.splitlines()
    assert [line.split()[-1] for line in lines] == ["BY", "rollback", "promotion", "promotion"]
    assert client.rollback("live")["submission_id"] == bad["submission_id"]

    shutil.rmtree(folder)
    again = shell.json("resubmit", good["submission_id"], "--same-revision", "--set", "best_of=2", "--wait")
    assert (again["artifact"], again["best_of"]) == (good["artifact"], 2)
    refused = shell("resubmit", good["submission_id"], "--same-revision", "--set", "quantization_mode=w8a8", status=1)
    assert "stored weights" in refused.stderr

    status, shown = on_a_terminal(shell, "n", "teardown", "live")
    assert (status, "serves live" in shown, client.record("live")["status"]) == (1, True, "deployed")
    assert "Warning: Chats with live now fail" in shell("teardown", "live", stdin=subprocess.DEVNULL).stderr


def test_on_a_full_disk_chats_go_on_and_submissions_are_told_why(scripted, new_repo, tmp_path):
    first, second = new_repo("disk/first"), new_repo("disk/second")
    with SmallDisk(tmp_path / "home", "2g") as disk, Shell(disk.seen_from_outside, **scripted) as shell:
        if not disk.exists:
            pytest.skip("a small disk needs user namespaces")
        shell.environment["MODELYARD_HOME"] = str(tmp_path / "home")
        supervisor = shell.start(*disk.enter, shell.program, "up")
        wait_for(shell.files.stack_url)
        client = shell.client
        app = Client(client.url, client.create_key("site", "app")["key"])
        name = client.submit({"model_repo": first, "alias": "prod"})
        shell.until(name, aliases=["prod"])
        app.chat("prod", HI)

        assert disk.fill()
        # Starting it again makes the supervisor write to the disk.
        os.kill(shell.pids()["arena"], 9)
        assert "arena was started again\n" in iter(supervisor.stdout.readline, "")
        nats_log = disk.seen_from_outside / "logs" / "nats.log"

        def jetstream_is_off():
            assert app.chat("prod", HI)["submission_id"] == name
            with pytest.raises(ModelyardError) as refusal:
                client.submit({"model_repo": second})
            assert refusal.value.code == "disk_full"
            try:
                # Writes, until NATS has run out of the space in its own files.
                client.create_key("filler")
            except ModelyardError as error:
                return error.code

        assert wait_for(jetstream_is_off) == "disk_full", nats_log.read_text()
        assert (app.chat("prod", HI)["submission_id"], supervisor.poll()) == (name, None)

        disk.free()

        def accepted():
            assert app.chat("prod", HI)["submission_id"] == name
            try:
                return client.submit({"model_repo": second}, idempotency_key="after")
            except ModelyardError as error:
                assert error.code in ("broker_unavailable", "disk_full")

        shell.until(wait_for(accepted), stage="serving")
        assert client.record("prod")["status"] == "deployed"
