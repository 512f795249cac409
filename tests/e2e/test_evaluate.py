"""`modelyard evaluate`, from folders to a verdict."""

import json
import shutil
import signal

import pytest

from tests.support.models import tiny_llama
from tests.support.waiting import wait_for


@pytest.mark.slow
def test_folders_become_a_verdict_despite_a_broken_one_and_only_unchanged_ones_are_reused(shell, orders, tmp_path):
    chats, client = tmp_path / "chats.jsonl", shell.client
    rows = [{"instruction": f"Count to {number}.", "output": "one two"} for number in range(16)]
    chats.write_text("\n".join(map(json.dumps, rows)))
    broken, first, second = (tmp_path / f"checkpoint-{number}" for number in range(3))
    for seed, folder in enumerate((broken, first, second)):
        tiny_llama(folder, seed=900 + seed)
    (broken / "model.safetensors").unlink()
    options = ("--quantization", "none", "--set", "best_of=1")

    verdict = shell.json("evaluate", chats, broken, first, second, *options, "--keep", "1", "--dry-run")
    ids = {figures["source"]: name for name, figures in verdict["models"].items()}
    assert (set(ids), verdict["baseline"]) == ({str(first), str(second)}, ids[str(first)])
    # The scripted engine gives both the same likelihoods.
    assert (verdict["winner"], verdict["outside_the_best"]) == (None, [])
    assert {(one["win_rate"], one["examples"]) for one in verdict["models"].values()} == {(0.5, 16)}
    assert [problem["code"] for problem in verdict["left_out"].values()] == ["no_weights"]
    shown = shell("evaluations", "show", verdict["evaluation_id"]).stdout
    assert all(text in shown for text in (str(second), verdict["conclusion"], verdict["link"]))

    shutil.copy(tiny_llama(tmp_path / "retrained", seed=999) / "model.safetensors", second)
    asked = {"quantization_mode": "none", "generation_params": {"best_of": 1}}
    assert [client.find(asked | {"model_repo": str(folder)}) for folder in (first, second)] == [ids[str(first)], None]
    assert client.find(asked | {"model_repo": str(first), "generation_params": {"best_of": 2}}) is None

    successor = ids[str(second)].replace("_v1", "_v2")
    orders.give(successor, "slow")
    again = shell.start(shell.program, "evaluate", verdict["dataset"]["name"], first, second, *options)
    wait_for(lambda: again.stdout.readline().startswith("Started") or again.poll() is not None)
    again.send_signal(signal.SIGINT)
    assert "Cancelled" in again.stdout.read()
    cancelled = shell.json("evaluations")[0]
    assert (cancelled["status"], cancelled["models"]) == ("cancelled", [ids[str(first)], successor])
    assert [client.record(name)["status"] == "deployed" for name in cancelled["models"]] == [True, False]
    client.remove_dataset(verdict["dataset"]["name"])
