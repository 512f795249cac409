"""Recipes and adapters on one engine, with every service real and the engine scripted."""

import asyncio
import os
import signal

import pytest

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.buckets.rows import Endpoints, Presence
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams
from tests.support.waiting import eventually

HI = {"chat_history": [{"sender": "user", "message": "hi"}]}
QUICK = {"stress_requests": 1, "profile_seconds": 0, "score_seconds": 0, "retry_delay": 0.1}


@pytest.fixture
def gateway_settings():
    return {}


async def said_by(api, name):
    return (await api.ok("POST", f"/models/{name}/chat", HI))["model_output"]


async def engines_of(api, names):
    return [(await api.ok("GET", f"/models/{name}"))["engine_id"] for name in names]


async def adapter_name(installation, name):
    return (await installation.broker.events.state(name)).require(ev.Uploaded).adapter.name


async def test_recipes_that_arrive_together_share_an_engine_which_goes_with_its_last_user(api, installation):
    names, orders = ["a", "b", "c", "d"], installation.orders
    for number, name in enumerate(names):
        await installation.upload(name, artifact="one", generation_params=GenerationParams(top_k=number + 1))
    async with installation.services("deployer", "deployer", "reaper"):
        for name in names:
            await installation.event(name, ev.Deployed)
            await installation.pass_checks(name)
        [engine] = set(await engines_of(api, names))
        assert [len(orders.starts(name)) for name in names] == [name == engine for name in names]
        assert [await said_by(api, name) for name in names] == ["reply 1"] * 4
        assert [request["top_k"] for request in orders.requests(engine)[-4:]] == [1, 2, 3, 4]

        # The submission that started it leaves first.
        *earlier, last = sorted(names, key=lambda name: name != engine)
        for name in earlier:
            assert not any("engine" in thing for thing in (await installation.tear_down(name)).removed)
        assert (await said_by(api, last), len(orders.starts(engine))) == ("reply 1", 1)
        assert (await api.ok("GET", f"/models/{last}"))["engine_state"] == "awake"
        assert "engine m-" in (await installation.tear_down(last)).removed[0]
        await installation.nothing_remains()
    records = [await api.ok("GET", f"/models/{name}") for name in names]
    assert {(record["engine_id"], record["engine_state"], record["gpu_seconds"]) for record in records} == {
        (engine, None, 0)
    }
    total = (await installation.buckets.engine_costs.get(engine)).total().engine_seconds
    assert sum(record["engine_seconds"] for record in records) == pytest.approx(total, abs=0.01)
    assert min(record["engine_seconds"] for record in records) > 0


async def test_dedicated_private_and_production_models_keep_newcomers_out(api, installation, key_for):
    async with installation.services("deployer"):
        await installation.serve("holder", artifact="one")
        await api.ok("PUT", "/aliases/prod", {"submission_id": "holder"})
        asked = {
            "alone": {"dedicated": True},
            "secret": {"private": True, "developer_uid": "one"},
            "public": {"developer_uid": "another"},
            "own": {"developer_uid": "one"},
            "heir": {"alias": "prod"},
        }
        for name, fields in asked.items():
            await installation.serve(name, artifact="one", asked=fields)
        assert await engines_of(api, asked) == ["alone", "secret", "public", "secret", "holder"]
        seen = [(await api.ok("GET", "/models/own", **await key_for(name)))["engine_id"] for name in ("one", "another")]
        assert seen == ["secret", None]


@pytest.mark.slow
async def test_an_engine_has_the_replicas_of_its_most_demanding_user_and_restarts_once_for_all(api, installation):
    orders = installation.orders
    async with installation.services("deployer", "reaper"):
        await installation.serve("a", artifact="one")
        await installation.serve("b", artifact="one", replicas=2)
        for name in "ab":
            await installation.condition(name, 2)
        os.kill(orders.running("a")[0], signal.SIGKILL)
        await eventually(lambda: len(orders.starts("a")) == 3)
        for name in "ab":
            await installation.condition(name, 2)
        await installation.tear_down("b")
        await eventually(lambda: len(orders.running("a")) == 1)
        assert (await said_by(api, "a"), len(orders.starts("a")), orders.starts("b")) == ("reply 1", 3, [])


@pytest.mark.slow
async def test_whoever_joins_as_the_last_user_leaves_is_served(api, installation):
    async with installation.services("deployer", "reaper"):
        await installation.serve("m0", artifact="one")
        for number in range(1, 9):

            async def leave(number=number):
                await asyncio.sleep(0.012 * number)
                await installation.tear_down(f"m{number - 1}")

            await asyncio.gather(leave(), installation.serve(f"m{number}", artifact="one"))
            assert await said_by(api, f"m{number}") == "reply 1"
            assert len(await installation.buckets.engines.items()) == 1
        await installation.tear_down("m8")
        await installation.nothing_remains()


async def test_an_engine_from_before_rows_is_adopted_as_it_runs_and_nothing_is_shared_until_all_are_upgraded(
    api, installation
):
    buckets = installation.buckets
    async with installation.services("deployer"):
        await installation.serve("old", artifact="one")
    await buckets.engines.delete("old")
    await buckets.endpoints.change("old", lambda row: Endpoints(urls=row.urls))
    await buckets.workers.put("gateway/old/1", Presence(service="gateway", host="old", pid=1))
    async with installation.services("deployer"):
        assert (await eventually(lambda: buckets.engines.get("old"))).is_adopted
        await installation.serve("during", artifact="one")
        await buckets.workers.delete("gateway/old/1")
        await installation.serve("after", artifact="one")
        assert await engines_of(api, ["old", "during", "after"]) == ["old", "during", "old"]
        assert (await said_by(api, "after"), len(installation.orders.starts("old"))) == ("reply 1", 1)
    # A deployer of the earlier release can still read the ledger.
    assert '"submission_id":"old"' in (await buckets.ledger.get(SINGLE_ROW)).model_dump_json()


@pytest.mark.slow
async def test_adapters_are_loaded_checked_brought_back_and_unloaded(api, installation):
    orders = installation.orders

    async def answer_with_their_own():
        answers = [(await api.call("POST", f"/models/{name}/chat", HI))[1] for name in "ab"]
        assert all(answer.get("model_output") in (None, own) for answer, own in zip(answers, expected, strict=True))
        return all("model_output" in answer for answer in answers)

    async with installation.services("deployer", "checker", "reaper", **QUICK):
        for name in "ab":
            await installation.upload(name, artifact="base", adapter=(8, "works"))
            assert (await installation.event(name, ev.Checked)).adapter_effect == 0.5
        await installation.upload("base", artifact="base")
        await installation.event("base", ev.Scored)
        assert (await engines_of(api, ["b", "base"]), await said_by(api, "base")) == (["a", "a"], "reply 1")
        expected = [f"reply 1 of {await adapter_name(installation, name)}" for name in "ab"]
        assert await answer_with_their_own()

        os.kill(orders.running("a")[0], signal.SIGKILL)
        await eventually(lambda: len(orders.adapter_calls("a")) == 4)
        await eventually(answer_with_their_own)
        # As a container does that restarts at the same address.
        orders.give("a", "forget")
        await eventually(lambda: len(orders.adapter_calls("a")) == 6)
        await eventually(answer_with_their_own)

        await installation.tear_down("a")
        await eventually(lambda: orders.adapter_calls("a")[6:])
        assert orders.adapter_calls("a")[6:] == [["unload", await adapter_name(installation, "a")]]
        assert (await said_by(api, "b"), len(orders.starts("a"))) == (expected[1], 2)
        for name in ("b", "base"):
            await installation.tear_down(name)
        await installation.nothing_remains()


async def test_a_further_adapter_with_the_same_recipe_gets_a_shorter_stress_check(api, installation):
    recipes, requests = {"first": 1, "same": 1, "other": 2}, {}
    async with installation.services("deployer", "checker", **QUICK | {"stress_requests": None}):
        for name, top_k in recipes.items():
            params = GenerationParams(top_k=top_k)
            await installation.upload(name, artifact="base", adapter=(8, "works"), generation_params=params)
            checked = await installation.event(name, ev.Checked)
            requests[name] = (checked.requests, checked.adapter_effect)
    assert await engines_of(api, recipes) == ["first"] * 3
    assert requests == {"first": (5, 0.5), "same": (1, 0.5), "other": (5, 0.5)}


@pytest.mark.slow
async def test_a_bad_adapter_fails_its_own_submission_and_never_its_neighbours(api, installation):
    codes = {
        "refused": {"adapter_failed"},
        "ignored": {"adapter_has_no_effect"},
        "crashes": {"adapter_failed"},
        "crashes in chats": {"stress_failed", "engine_crash_loop"},
    }
    async with installation.services("deployer", "checker", "reaper", max_restarts=0, **QUICK):
        # Even the submission that starts the engine may be the bad one.
        installation.orders.give("first", "slow")
        await installation.upload("first", artifact="base", adapter=(8, "crashes"))
        await eventually(lambda: installation.orders.starts("first"))
        await installation.upload("good", artifact="base", adapter=(8, "works"))
        await installation.logged("good", "Joining the engine first")
        installation.orders.lift("first", "slow")
        assert "the adapter crashed" in (await installation.event("first", ev.Failed)).message
        await installation.event("good", ev.Scored)
        for number, (behaviour, expected) in enumerate(codes.items()):
            await installation.upload(f"bad{number}", artifact="base", adapter=(8, behaviour))
            assert (await installation.event(f"bad{number}", ev.Failed)).code in expected

        async def answers():
            return (await api.call("POST", "/models/good/chat", HI))[0] == 200

        await eventually(answers)
        assert (await installation.buckets.engines.get("first")).user("good").crashes == []


@pytest.mark.slow
async def test_checks_that_wait_for_one_engine_do_not_hold_up_those_of_another(installation):
    installation.orders.give("m0", "hang")
    async with installation.services("deployer", "checker", **QUICK):
        for name in (f"m{number}" for number in range(7)):
            await installation.upload(name, artifact="one")
            await installation.event(name, ev.Deployed)
        await installation.upload("other")
        await installation.event("other", ev.Scored)
        assert installation.orders.chats_by_pid("m0").total() == 1
        installation.orders.lift("m0", "hang")
        for number in range(7):
            await installation.event(f"m{number}", ev.Scored)


@pytest.mark.slow
async def test_a_profile_is_reused_where_the_load_agrees_and_says_if_it_had_company(api, installation):
    async def chat_during_a_profile():
        while True:
            await said_by(api, "a")
            await asyncio.sleep(0.1)

    profiled = {"profile_seconds": 2.5, "profile_requests": 10_000, "profile_concurrency": 64}
    installation.orders.give("a", "takes", "0.3")
    async with installation.services("deployer", "checker", "checker", **QUICK | profiled):
        await installation.upload("a", artifact="one")
        await installation.event("a", ev.Deployed)
        await installation.upload("b", artifact="one", generation_params=GenerationParams(temperature=0.5))
        first, second = sorted(
            [await installation.event(name, ev.Profiled) for name in "ab"], key=lambda one: bool(one.reused)
        )
        assert (first.reused, first.had_company, second) == (None, None, first.model_copy(update={"reused": True}))
        chatting = asyncio.create_task(chat_during_a_profile())
        await installation.upload("c", artifact="one", generation_params=GenerationParams(best_of=2))
        await installation.event("c", ev.Profiled)
        chatting.cancel()
    record = await api.ok("GET", "/models/c")
    assert (record["engine_id"], record["profile_reused"], record["profile_had_company"]) == ("a", None, True)
