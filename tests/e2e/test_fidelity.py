"""`modelyard fidelity`, and the flags that ask for it."""

from tests.support.models import tiny_llama


def test_a_folder_is_measured_on_request_and_another_scheme_needs_no_twin(shell, orders, tmp_path):
    folder, chats, client = tiny_llama(tmp_path / "faithful", seed=950), tmp_path / "chats.txt", shell.client
    chats.write_text("Why is the sky blue?\nCount to three.")
    client.add_dataset("default", [{"prompt": "Hi", "completion": "Hello there"}])
    orders.give("local-faithful_v1", "tilt", "0.25")
    orders.give("local-faithful_v2", "tilt", "1")

    record = shell.json("submit", folder, "--fidelity", "--wait")
    assert (record["stage"], record["fidelity"]["same_top_token"]) == ("serving", 1)
    verdict = shell.json("evaluate", folder, "--quantization", "w4a16", "--set", "best_of=1", "--fidelity")
    assert verdict["models"]["local-faithful_v2"]["kl_mean"] > 10 * record["fidelity"]["kl_mean"] > 0
    assert sum(bool(one["twin_of"]) for one in client.records(model_repo=str(folder))) == 1
    assert f"{record['fidelity']['kl_mean']:.4f}" in shell("leaderboard").stdout

    assert record["fidelity"]["summary"] in shell("fidelity", "local-faithful_v1").stdout
    tiny_llama(folder, seed=951)
    assert "source_changed" in shell("fidelity", "local-faithful_v1", "--dataset", chats, status=1).stderr
    for dataset in client.datasets():
        client.remove_dataset(dataset["name"])
