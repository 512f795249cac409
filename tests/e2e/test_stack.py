"""Starting and stopping stacks, and `run` from beginning to end."""

import os
import re
import signal
import stat

import psutil
import pytest

from modelyard import Client, ModelyardError
from modelyard.system.ports import free_port
from tests.support.models import tiny_llama
from tests.support.processes import is_alive
from tests.support.stack import Shell
from tests.support.vllm import vllm_command
from tests.support.waiting import wait_for

BRIEFLY = {"MODELYARD_PROFILE_SECONDS": "30", "MODELYARD_PROFILE_REQUESTS": "3", "MODELYARD_SCORE_SECONDS": "0.001"}


def test_run_takes_a_folder_through_the_real_engine_and_leaves_no_process(tmp_path):
    tiny_llama(tmp_path / "checkpoint-500")
    with Shell(tmp_path / "a home", MODELYARD_ENGINE="builtin", **BRIEFLY) as shell:
        # With both streams in one file, their order shows what came first.
        run = '"$0" run ./checkpoint-500 --ask Hello? --set max_output_tokens=8 2>&1'
        said = shell.run("sh", "-c", run, shell.program, cwd=tmp_path).stdout
        assert (shell.files.stack_url(), list(shell.files.root.glob("engines/*/m-*"))) == (None, [])
        assert not [p for p in psutil.process_iter(["cmdline"]) if str(tmp_path) in " ".join(p.info["cmdline"] or [])]
    steps = ["✓ deploying", "5 requests, 0 failed", "\n> Hello?\n", "Profile: ", "\nSubmission ", "\nNext:\n"]
    assert sorted(steps, key=said.index) == steps
    assert said.count("5 requests, 0 failed") == 1
    summary = dict(re.findall(r"^([A-Z][\w-]+)  +(.+)$", said[said.index("\nSubmission ") :], re.MULTILINE))
    assert list(summary) == ["Submission", "Model", "Engine", "Latency", "Throughput", "Family-friendly", "Perplexity"]
    assert (summary["Submission"], summary["Model"][-3:]) == ("local-checkpoint-500_v1 (torndown)", "fp8")
    assert re.match(r"\d+% \(95% interval \d+% to \d+%\), .* alt-profanity-check", summary["Family-friendly"])
    # Random weights know nothing: every token of the 512 is about as likely as any other.
    assert 400 < float(summary["Perplexity"]) < 700
    assert "\n  modelyard run ./checkpoint-500 --keep " in said
    # The engine that was started early is the one that served.
    assert not (shell.files.root / "engines" / "spare").exists()


@pytest.mark.slow
def test_a_stack_is_private_and_keeps_everything_across_restarts(tmp_path, scripted, orders, new_repo, shared_stack):
    with Shell(tmp_path / "home", **scripted) as shell:
        result = shell.json("run", new_repo("test/kept"), "--keep", "--tag", "lr=2e-3")
        assert result["record"]["tags"] == {"lr": "2e-3"}
        kept = result["record"]["submission_id"]
        assert (result["reply"]["model_output"], shell.json("status", kept)["stage"]) == ("reply 1", "serving")
        assert "running in" in shell("up", status=1).stderr

        processes = [psutil.Process(pid) for pid in (*shell.pids().values(), *orders.running(kept))]
        listening = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        assert len(listening) >= 4
        assert set(listening) <= {"127.0.0.1", "::1"}
        assert stat.S_IMODE(shell.files.key_file.stat().st_mode) == 0o600
        assert kept not in shared_stack.json("list")
        with pytest.raises(ModelyardError, match="key is missing or wrong"):
            Client(shell.files.stack_url(), shared_stack.files.admin_key()).workers()

        # A supervisor that is killed leaves its processes; the next one ends them and adopts the engine.
        orphans, engine = shell.pids(), orders.running(kept)
        os.kill(orphans["supervisor"], signal.SIGKILL)
        wait_for(lambda: shell.files.stack_url() is None)
        port = free_port()
        supervisor = shell.up("--scale", "checker=2", "--scale", "uploader=0", "--port", str(port))
        assert not any(map(is_alive, orphans.values()))
        assert (shell("chat", kept, "hi").stdout, orders.running(kept)) == ("reply 1\n", engine)
        assert {"checker", "checker-2"} <= set(shell.pids())

        running = shell.pids()
        supervisor.send_signal(signal.SIGINT)
        assert supervisor.wait(60) == 0
        assert not any(map(is_alive, [*running.values(), *engine]))
        assert "modelyard up" in shell("status", kept, status=1).stderr

        shell.up("--scale", "uploader=0")
        assert shell.files.stack_url() == f"http://127.0.0.1:{port}"
        wait_for(lambda: orders.running(kept))
        assert shell.until(kept, stage="serving")["events"] == result["record"]["events"]
        assert shell("chat", kept, "hi").stdout == "reply 1\n"
        shell("down")
        assert (shell.pids(), orders.running(kept)) == ({}, [])


def test_run_on_a_running_stack_fails_with_cause_and_hint_and_tears_down_on_ctrl_c(shell, orders, new_repo):
    orders.give("test-crashes_v1", "crash", "RuntimeError: no kernel for this")
    said = shell("run", new_repo("test/crashes"), status=1).stderr
    assert "Error (engine_crashed)" in said
    assert "RuntimeError: no kernel for this\nHint: " in said

    orders.give("test-interrupted_v1", "slow")
    run = shell.start(shell.program, "run", new_repo("test/interrupted"))
    wait_for(lambda: orders.running("test-interrupted_v1"))
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    assert (shell.client.record("test-interrupted_v1")["status"], shell.remains()) == ("torndown", [])


@pytest.mark.slow
def test_run_through_real_vllm(tmp_path):
    model = tiny_llama(tmp_path / "model")
    with Shell(tmp_path / "home", MODELYARD_VLLM_COMMAND=vllm_command(), CUDA_VISIBLE_DEVICES="", **BRIEFLY) as shell:
        record = shell.json("run", model, "--set", "max_output_tokens=8", "--set", "best_of=2")["record"]
    assert (record["engine"].split()[0], record["quantization"], record["stress"]["failures"]) == ("vllm", "fp8", 0)
    assert (record["latencies"][0]["batch_size"], record["family_friendly_replies"]) == (1, 8)
    assert 400 < record["perplexity"] < 700
