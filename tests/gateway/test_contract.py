"""The OpenAPI document against the running gateway, and the client against the document."""

import asyncio
import inspect
import re
from datetime import UTC, datetime

import httpx
import pytest

from modelyard import Client, ModelyardError
from modelyard_gateway.service import build_app
from tests.support.installation import KEY

DOCUMENT = build_app(None).openapi()
OPERATIONS = [(method, path, one) for path, methods in DOCUMENT["paths"].items() for method, one in methods.items()]
HI = {"chat_history": [{"sender": "user", "message": "hi"}]}


def test_every_operation_is_described_with_its_body_its_answer_and_its_errors():
    without_body = {"deactivate", "teardown", "create_link", "roll_back", "cancel_evaluation", "cancel_fidelity"}
    without_body |= {"sleep"}
    for method, path, operation in OPERATIONS:
        assert operation["description"], path
        assert set(operation["responses"]) == {"200", "4XX", "5XX"}, path
        assert "$ref" in str(operation["responses"]["200"]) or path == "/aliases", path
        takes_body = method in ("post", "put") and operation["operationId"] not in without_body
        assert ("requestBody" in operation) == takes_body, path
    assert len({operation["operationId"] for *_, operation in OPERATIONS}) == len(OPERATIONS)
    assert set(re.findall(r"#/components/schemas/([\w-]+)", str(DOCUMENT))) == set(DOCUMENT["components"]["schemas"])


def use_everything(client):
    name = client.submit({"model_repo": "owner/model"}, idempotency_key="once")
    assert client.submit({"model_repo": "owner/model"}, idempotency_key="once") == name
    assert client.ready() == {"status": "ok"}
    with pytest.raises(ModelyardError, match="No uploader"):
        client.inspect({"model_repo": "owner/model"})
    client.check_resubmit(name)
    assert [client.resubmit(name), name] == [one["submission_id"] for one in client.records(limit=2)]
    assert client.import_record({"submission_id": "old_v1", "model_repo": "old"})["imported"]
    assert (client.events(name)[0]["event"], client.flagged(name)) == ("submitted", [])
    assert (client.scale(name, 2)["replicas"], client.pin(name)["pinned"]) == (2, True)
    assert client.deactivate(name)["status"] == client.wait(name)["status"] == "inactive"
    assert client.teardown(name)["submission_id"] == name

    assert [user["submission_id"] for engine in client.engines() for user in engine["users"]] == ["a", "b"]
    assert client.cost(since=datetime(2020, 1, 1, tzinfo=UTC), by="repo")["since"] == "2020-01-01T00:00:00Z"
    client.alias("prod", "a")
    assert (client.aliases(), client.model("prod")["id"], len(client.models())) == ({"prod": "a"}, "prod", 3)
    client.alias("prod", "b")
    assert client.rollback("prod")["submission_id"] == client.alias_history("prod")[0]["submission_id"] == "a"
    assert client.remove_alias("prod") == {"name": "prod"}
    asked = {"model": "a", "messages": [{"role": "user", "content": "hi"}]}
    assert client.preview("a", asked["messages"])["model_input"] == client.chat("a", HI)["model_input"]
    assert client.chat("a", HI)["model_output"] == client.complete(asked)["choices"][0]["message"]["content"]
    assert "".join(one["choices"][0]["delta"]["content"] for one in client.stream(asked | {"best_of": 1})) == "one two"
    assert client.complete_text({"model": "a", "prompt": "Once upon"})["choices"][0]["text"] == " reply 0"

    assert client.compare("a", "b", "hi")["right"]["reply"]["model_input"] == client.chat("b", HI)["model_input"]
    assert client.find({"model_repo": "owner/another"}) is None
    started = client.evaluate(["a"], baseline="b")["evaluation_id"]
    with pytest.raises(ModelyardError, match="No evaluator is running"):
        client.wait_for_evaluation(started, timeout=0)
    assert [client.cancel_evaluation(started)] == [client.wait_for_evaluation(started)] == client.evaluations()
    with pytest.raises(ModelyardError, match="no verdict"):
        client.keep_best(started, 1)
    for read in (client.evaluation_pairs, lambda name: list(client.export_evaluation(name))):
        with pytest.raises(ModelyardError, match="compared no replies"):
            read(started)
    with pytest.raises(ModelyardError, match="not given to this key"):
        client.vote_on_pair(started, "unknown", "tie")
    assert (client.ballot(started), client.agreement(started)["votes"]) == (None, 0)
    assert client.delete_evaluation(started) == {"evaluation_id": started}

    with pytest.raises(ModelyardError, match="No evaluator is running"):
        client.fidelity("a", timeout=0)
    assert client.cancel_fidelity("a") == client.measurement("a")

    assert client.vote(client.battle(HI)["battle_id"], "tie")["counted"]
    assert client.import_battles([{"battle_id": "1", "left": "a", "right": "b", "winner": "left"}])["imported"] == 1
    assert client.import_battles(b"battle_id,left,right,winner\n1,a,b,left")["repeated"] == 1
    assert (client.retire(dry_run=True), len(list(client.leaderboard(live=True)))) == ([], 2)

    assert client.sign_in_link().startswith(f"{client.url}/ui/")
    key = client.create_key("dev", quota={"max_live": 1})
    assert client.set_quota(key["key_id"], {"max_live": 2}) == Client(client.url, key["key"]).own_key()
    assert [client.revoke_key(key["key_id"])] == client.keys()
    assert [client.add_judge("outside", f"{client.url}/v1", "a", KEY)] == client.judges()
    assert client.judge_pairs("outside", [{"messages": asked["messages"], "left": "a", "right": "a"}])[0][
        "is_identical"
    ]
    assert client.remove_judge("outside") == {"name": "outside"}
    assert client.add_dataset("few", [asked, "Why?"])["rows"] == len(client.dataset("few")["sample"]) == 2
    assert "few" in [one["name"] for one in client.datasets()]
    assert client.remove_dataset("few") == {"name": "few", "cancelled": []}
    client.store_credential("team", "hf_secret", ["team"])
    assert (list(client.credentials()), client.remove_credential("team")) == (["team"], {"name": "team"})
    assert "arena" in [worker["service"] for worker in client.workers()]
    assert client.sweep(dry_run=True)["problems"] == []
    assert client.engine("b")["runtime"] == "process"
    with pytest.raises(ModelyardError, match="no submission"):
        client.sleep("unknown")


async def test_a_grid_is_validated_first_says_what_a_refusal_left_and_can_be_sent_again(api):
    def use(admin):
        key = admin.create_key("dev", quota={"max_live": 3})
        client, model = Client(admin.url, key["key"]), {"model_repo": "a/b", "generation_params": {"top_k": 3}}
        with pytest.raises(ModelyardError, match="With temperature=7"):
            client.submit_grid(model, {"temperature": [1, 7]})
        grid = {"temperature": [0.7, 1], "formatter": ["auto", "chatml"]}
        with pytest.raises(ModelyardError, match=r"3 of 4 recipes .*: a-b_v1, a-b_v2, a-b_v3\.") as caught:
            client.submit_grid(model, grid, idempotency_key="once")
        assert caught.value.code == "quota_exceeded"
        admin.set_quota(key["key_id"], {})
        ids = client.submit_grid(model, grid, idempotency_key="once")
        assert ids == [f"a-b_v{number}" for number in (1, 2, 3, 4)]
        third = client.record(ids[2])
        assert (third["formatter"], *map(third["generation_params"].get, ("temperature", "top_k"))) == ("auto", 1, 3)

    await asyncio.to_thread(use, Client(f"http://127.0.0.1:{api.settings.port}", KEY))


async def test_the_client_does_all_that_the_api_does(api, installation, monkeypatch):
    sent, send = [], httpx.Client.send
    monkeypatch.setattr(
        httpx.Client, "send", lambda self, request, **more: sent.append(request) or send(self, request, **more)
    )
    async with installation.services("deployer", "reaper", "arena"):
        for name in ("a", "b"):
            await installation.serve(name)
        await asyncio.to_thread(use_everything, Client(f"http://127.0.0.1:{api.settings.port}", KEY))
    routes = [f"{one.method} {one.url.path}" for one in sent]
    unused = [
        operation["operationId"]
        for method, path, operation in OPERATIONS
        if not any(re.fullmatch(f"{method.upper()} {re.sub('{.*?}', '[^/]+', path)}", route) for route in routes)
    ]
    assert unused == ["deactivate_by_get", "teardown_by_get", "healthy"]
    methods = [method for name, method in inspect.getmembers(Client, inspect.isfunction) if name[0] != "_"]
    assert [method.__name__ for method in methods if "Any" in str(method.__annotations__["return"])] == [
        "request",
        "stream",
    ]
