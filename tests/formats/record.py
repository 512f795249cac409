"""Records an installation with something of everything: `python -m tests.formats.record NAME`.

Run it once for each new format. A recording is never made again, as it stands for what people have stored.
"""

import base64
import json
import sys
import tempfile
from pathlib import Path

from modelyard.artifacts.store import DATASETS
from tests.support.adapters import save_adapter
from tests.support.hub import FakeHub
from tests.support.models import tiny_llama, tiny_reasoner, tiny_scorer
from tests.support.scripted_engine import Orders
from tests.support.stack import Shell
from tests.support.waiting import wait_for

HI = {"chat_history": [{"sender": "user", "message": "hi"}]}


def populate(shell, hub, folder):
    """Returns the secrets of a key in force and of a revoked one, and the key that encrypts Hub tokens."""
    for seed, repo in enumerate(("sample/one", "sample/two")):
        hub.add(repo, tiny_llama(folder / repo, seed=seed))
    hub.add("sample/judge", tiny_scorer(folder / "judge"))
    hub.add("sample/lora", save_adapter(folder / "sample/two", folder / "lora", base_name="sample/two"))
    client = shell.client
    key, revoked = client.create_key("team", quota={"max_live": 5}), client.create_key("site", "app")
    client.revoke_key(revoked["key_id"])
    client.store_credential("ours", "hf_not_a_real_token", ["elsewhere"], ["team"])
    judge = client.submit({"model_repo": "sample/judge"})
    one = client.submit({"model_repo": "sample/one", "reward_model": judge, "alias": "prod", "formatter": "chatml"})
    two = type(client)(client.url, key["key"]).submit(
        {"model_repo": "sample/two", "private": True}, idempotency_key="1"
    )
    gone = client.resubmit(two, {"generation_params": {"temperature": 0.5}, "alias": "removed", "tags": {"lr": "2e-3"}})
    adapted = client.submit({"model_repo": "sample/lora", "adapter_mode": "attach", "dedicated": True})
    for name in (judge, one, two, gone, adapted):
        shell.until(name, stage="serving")
    wait_for(lambda: len(client.aliases()) == 2)
    client.remove_alias("removed")
    client.pin(one)
    client.vote(client.battle(HI)["battle_id"], "left")
    pairs, winners = [(one, two), (two, gone)], ("left", "left", "tie", "right", "left")
    rows = [{"battle_id": f"b.{n}", "left": pairs[n % 2][0], "right": pairs[n % 2][1]} for n in range(30)]
    client.import_battles([row | {"winner": winners[n % 5]} for n, row in enumerate(rows)])
    client.deactivate(gone, "It lost.")
    shell.until(gone, status="torndown")
    # One model is kept for a rollback. The other is replaced at once, and comes back from the store.
    for more in ({}, {"keep_previous": "365d"}, {}):
        holder = client.submit({"model_repo": "sample/one", "alias": "staging", "replace": True} | more)
        shell.until(holder, aliases=["staging"])
    shell.until(client.alias_history("staging")[1]["submission_id"], status="torndown")
    client.rollback("staging")
    shell.until(client.submit({"model_repo": "sample/absent"}), status="failed")
    hub.add("sample/thinker", tiny_reasoner(folder / "thinker", seed=2))
    for recipe in ({"chat_template_kwargs": {"enable_thinking": False}}, {"preset": "api"}):
        shell.until(client.submit({"model_repo": "sample/thinker"} | recipe), stage="serving")
    tried = shell.until(client.submit({"model_repo": "sample/two"}, selftest=True), stage="serving")["submission_id"]
    client.teardown(tried, "The selftest is over.")
    shell.until(tried, status="torndown")
    evaluate(client, [one, two], judge)
    measure_fidelity(shell, two)
    client.import_record(
        {"submission_id": "old_v3", "model_repo": "old", "timestamp": "2024-09-20", "celo_rating": 1249}
    )
    wait_for(lambda: sum(record["num_battles"] or 0 for record in client.leaderboard()) == 62)
    return {"in force": key["key"], "revoked": revoked["key"], "token key": shell.files.token_key()}


def evaluate(client, models, scorer):
    client.add_judge("outside", "http://127.0.0.1:9/v1", "big", "not-a-real-key", max_calls=7)
    rows = [{"instruction": f"Count to {number}.", "output": "one two"} for number in range(3)]
    client.add_dataset("counting", rows)
    for judge in (None, scorer, models[0]):
        name = client.evaluate(models, dataset="counting", judge=judge)["evaluation_id"]
        assert client.wait_for_evaluation(name)["status"] == "done"
        if ballot := client.ballot(name):
            client.vote_on_pair(name, ballot["ballot_id"], "left")


def measure_fidelity(shell, model):
    """One measurement that a submission asks for, and one that fails after an earlier one was done."""
    client = shell.client
    asked = {"quantization_mode": "w4a16_gptq", "calibration": "counting", "fidelity": True}
    calibrated = client.submit({"model_repo": "sample/one"} | asked)
    client.wait(calibrated)
    assert shell.until(calibrated, stage="serving")["fidelity"]
    client.fidelity(model, dataset="counting")
    client.measure_fidelity(model)
    client.teardown(wait_for(lambda: next(client.records(status="pending"), None))["submission_id"])
    wait_for(lambda: client.measurement(model)["status"] == "failed")
    for record in client.records():
        if record["twin_of"]:
            shell.until(record["submission_id"], status="torndown")
    # Its log-probabilities would make the recording many times as large.
    client.remove_dataset("default")


def dataset_objects(shell):
    """A backup holds only what is in NATS."""
    access = shell.s3_access()
    s3, keys = access.client(), [key for key in shell.stored() if f"/{DATASETS}/" in key]
    return {key: base64.b64encode(s3.get_object(Bucket=access.bucket, Key=key)["Body"].read()).decode() for key in keys}


def seen_through(client):
    """All that the API says of what is stored."""
    records = {record["submission_id"]: client.record(record["submission_id"]) for record in client.records()}
    evaluations = [one["evaluation_id"] for one in client.evaluations()]
    return {
        "records": records,
        "events": {name: client.events(name) for name in records},
        "leaderboard": [
            [one["submission_id"], one["celo_rating"], one["celo_interval"]] for one in client.leaderboard()
        ],
        "aliases": client.aliases(),
        "histories": {name: client.alias_history(name) for name in client.aliases()},
        "keys": client.keys(),
        "credentials": client.credentials(),
        "judges": client.judges(),
        "measurements": {name: client.measurement(name) for name, record in records.items() if record["fidelity"]},
        "datasets": {one["name"]: client.dataset(one["name"]) for one in client.datasets() if one["name"] != "default"},
        "evaluations": {name: client.evaluation(name) for name in evaluations},
        "pairs": {name: client.evaluation_pairs(name) for name in evaluations},
        "agreement": {name: client.agreement(name) for name in evaluations},
    }


def main(name):
    with tempfile.TemporaryDirectory() as scratch, FakeHub() as hub:
        folder = Path(scratch)
        variables = {"HF_ENDPOINT": hub.url, "MODELYARD_VLLM_COMMAND": Orders(folder / "orders").command}
        quick = {"DEACTIVATION_GRACE": "0", "SWEEP_INTERVAL": "1", "PROFILE_SECONDS": "2", "SCORE_SECONDS": "2"}
        with Shell(
            folder / "home", **variables, **{f"MODELYARD_{key}": value for key, value in quick.items()}
        ) as shell:
            shell.up()
            secrets = populate(shell, hub, folder)
            shell("backup", Path(__file__).with_name(f"{name}.zip"))
            expected = seen_through(shell.client) | {"secrets": secrets, "objects": dataset_objects(shell)}
    Path(__file__).with_name(f"{name}.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
