"""Idle engines sleep, and chats, newcomers, pins and votes wake them."""

import asyncio
import time

import pytest

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.buckets.rows import Endpoints, Presence
from modelyard.domain.engines.sizing import GIB
from modelyard.domain.submissions import events as ev
from modelyard.inference import draining, waking
from modelyard_deployer.sleeping import plan
from tests.gateway.test_sharing import HI, said_by
from tests.support import samples
from tests.support.waiting import eventually

ROOM_FOR_ONE = {"engine_memory": 3 * GIB, "evict_after": 0}
ROOM_FOR_TWO = {"engine_memory": 6 * GIB, "evict_after": 0}


@pytest.fixture
def gateway_settings():
    return {"rating_interval": 0.1}


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(draining, "_ROUTING_DELAY", 0.3)
    monkeypatch.setattr(plan, "_LEAST_AWAKE", 0.7)


async def asleep(installation, *names):
    """Waits until these are the only engines that sleep."""

    async def reached():
        phases = {name: row.phase for name, row in (await installation.buckets.engines.items()).items()}
        return {name: phase for name, phase in phases.items() if phase != "awake"} == dict.fromkeys(names, "asleep")

    await eventually(reached, what=f"{names} to be the sleepers")


@pytest.mark.slow
async def test_the_longest_idle_engine_makes_room_and_a_chat_wakes_it(api, installation):
    orders = installation.orders
    async with installation.services("deployer", "reaper", **ROOM_FOR_TWO):
        await installation.serve("a")
        await installation.serve("b", adapter=(8, "works"))
        await said_by(api, "a")
        await eventually(lambda: installation.buckets.last_use.get("a"))
        # Until both have been up for as long as they took to start, only one could be chosen.
        rows = (await installation.buckets.engines.items()).values()
        await eventually(lambda: all(time.time() > 2 * row.ready_at - row.started_at + 0.7 for row in rows))
        await installation.serve("c")
        await asleep(installation, "b")
        record = await api.ok("GET", "/models/b")
        shown = [record[key] for key in ("status", "stage", "engine_state", "ready_replicas", "alert")]
        assert (shown, orders.running("b")) == (["deployed", "serving", "asleep", 0, None], [])
        assert (await installation.buckets.ledger.get(SINGLE_ROW)).find("b") is None
        spent = record["engine_seconds"]

        assert all(
            text.startswith("reply 1 of lora-") for text in await asyncio.gather(*(said_by(api, "b") for _ in range(5)))
        )
        await asleep(installation, "a")
        assert [len(orders.starts(name)) for name in "abc"] == [1, 2, 1]
        assert not [line for line in await installation.broker.journal.lines("b") if line.level != "INFO"]
        for name in "abc":
            await installation.tear_down(name)
        await installation.nothing_remains()
    assert (await api.ok("GET", "/models/b"))["engine_seconds"] > spent > 0


async def test_an_admin_can_measure_an_engine_and_put_it_to_sleep_unless_it_must_stay_awake(api, installation):
    async with installation.services("deployer"):
        await installation.serve("a")
        await api.ok("PUT", "/aliases/prod", json={"submission_id": "a"})
        assert await api.refused("POST", "/engines/a/sleep") == (409, "engine_in_use")
        await api.ok("DELETE", "/aliases/prod")
        report = await api.ok("POST", "/engines/a/sleep")
        [listed] = report["devices"]
        assert (listed["id"], report["reserved_bytes"] > report["used_bytes"] > 2**20) == ("cpu", True)
        await asleep(installation, "a")
        assert await api.ok("GET", "/engines/a") == report | {"devices": [], "reserved_bytes": None, "used_bytes": None}
        assert await said_by(api, "a")
        assert len(installation.orders.starts("a")) == 2


@pytest.mark.slow
async def test_production_models_and_the_scorers_of_awake_models_never_sleep(api, installation):
    async with installation.services("deployer", idle_timeout=0.3):
        await installation.serve("scorer", kind="scorer")
        await installation.serve("user", asked={"reward_model": "scorer"})
        await installation.upload("aliased")
        await installation.event("aliased", ev.Deployed)
        await installation.broker.events.append("aliased", samples.checked())
        await api.ok("PUT", "/aliases/prod", {"submission_id": "aliased"})
        await installation.pass_checks("aliased")
        await installation.serve("idle")
        await asleep(installation, "scorer", "user", "idle")

        reply = await api.ok("POST", "/models/user/chat", HI)
        assert (reply["reward_model"], reply["degraded"]) == ("scorer", None)
        await asleep(installation, "scorer", "user", "idle")
        await api.ok("POST", "/models/user/pin")
        await asleep(installation, "idle")
        await installation.condition("user", 1)
        starts = [len(installation.orders.starts(name)) for name in ("scorer", "user", "aliased")]
        # A newcomer wakes the engine that it joins.
        await installation.serve("recipe", artifact="idle")
        assert (await api.ok("GET", "/models/recipe"))["engine_id"] == "idle"
        await asleep(installation, "idle")
        assert [len(installation.orders.starts(name)) for name in ("scorer", "user", "aliased")] == starts
        assert starts[2] == 1


@pytest.mark.slow
async def test_two_models_that_take_turns_for_one_place_do_not_thrash(api, installation):
    async with installation.services("deployer", **ROOM_FOR_ONE | {"evict_after": 3}):
        await installation.serve("a")
        await installation.serve("b")
        waiting, ends = asyncio.create_task(said_by(api, "a")), time.monotonic() + 4
        while time.monotonic() < ends:
            await said_by(api, "b")
            await asyncio.sleep(0.2)
        assert (waiting.done(), len(installation.orders.starts("a"))) == (False, 1)
        record = await api.ok("GET", "/models/a")
        assert (record["engine_state"], record["stage"], record["alert"]) == ("starting", "waiting", None)
        assert await waiting == "reply 1"
        assert [len(installation.orders.starts(name)) for name in "ab"] == [2, 1]


@pytest.mark.parametrize("gateway_settings", [{"chat_timeout": 1}])
async def test_a_chat_waits_in_a_bounded_queue_and_then_gets_a_503_with_retry_after(api, installation, monkeypatch):
    monkeypatch.setattr(waking, "MOST_WAITING", 2)
    await installation.upload("a")
    await installation.broker.events.append("a", samples.deployed())
    await installation.pass_checks("a")
    await installation.buckets.endpoints.put("a", Endpoints(urls=[], engine_id="a", sleep="asleep"))
    answers = await asyncio.gather(*(api.call("POST", "/models/a/chat", HI) for _ in range(3)))
    assert {(status, answer["error"]["code"]) for status, answer in answers} == {(503, "engine_waking")}
    assert sorted("waiting for it already" in answer["error"]["message"] for _, answer in answers) == [
        False,
        False,
        True,
    ]
    assert api.headers["Retry-After"] == "10"


@pytest.mark.slow
async def test_while_votes_come_in_sleepers_take_turns_in_the_arena(api, installation):
    async with installation.services("deployer", engine_memory=9 * GIB, evict_after=0.5):
        for name in "abcde":
            await installation.serve(name)
        rows = await installation.buckets.engines.items()
        sleepers, fought = {name for name, row in rows.items() if row.phase != "awake"}, set()
        assert len(sleepers) == 2

        async def all_have_fought():
            battle = await api.ok("POST", "/arena/chat", HI)
            outcome = await api.ok("POST", f"/arena/battles/{battle['battle_id']}/vote", {"winner": "tie"})
            fought.update((outcome["left"], outcome["right"]))
            return fought >= sleepers

        await eventually(all_have_fought)


@pytest.mark.slow
async def test_a_battle_wakes_two_models_if_all_sleep_and_a_new_deployer_finishes_a_sleep(api, installation):
    async with installation.services("deployer"):
        for name in "ab":
            await installation.serve(name)
    # As a deployer leaves it that dies just after its decision.
    for name in "ab":
        await installation.buckets.engines.change(name, lambda row: row.with_(phase="stopping", answered=[]))
    async with installation.services("deployer"):
        await asleep(installation, "a", "b")
        assert installation.orders.running("a") == []
        assert (await api.ok("POST", "/arena/chat", HI))["left"] == "reply 1"
        assert not (await installation.broker.events.state("a")).get(ev.Failed)


@pytest.mark.slow
async def test_an_alias_moves_to_a_sleeping_model_only_once_that_has_woken(api, installation):
    async with installation.services("deployer", idle_timeout=0.3):
        for name in ("first", "second"):
            await installation.serve(name)
        await api.ok("PUT", "/aliases/prod", {"submission_id": "first"})
        await asleep(installation, "second")
        starts = len(installation.orders.starts("second"))
        installation.orders.give("second", "slow")
        moving = asyncio.create_task(api.ok("PUT", "/aliases/prod", {"submission_id": "second"}))
        await eventually(lambda: len(installation.orders.starts("second")) > starts)
        assert (await api.ok("POST", "/models/prod/chat", HI))["submission_id"] == "first"
        installation.orders.lift("second", "slow")
        await moving
        await asleep(installation, "first")
        rollback = await api.ok("POST", "/aliases/prod/rollback?wait=0")
        assert (rollback["previous"], rollback["submission_id"], rollback["serving"]) == (
            "first",
            "owner-model_v1",
            False,
        )
        assert await api.ok("GET", "/aliases") == {"prod": "second"}


@pytest.mark.slow
async def test_an_older_engine_without_metrics_sleeps_promptly_but_only_after_the_upgrade_and_its_idle_time(
    installation,
):
    installation.orders.give("old", "unmetered")
    await installation.buckets.workers.put("gateway/old/1", Presence(service="gateway", host="old", pid=1))
    async with installation.services("deployer", idle_timeout=1.5):
        await installation.serve("old")
        await eventually(lambda: installation.orders.probes("old"))
        upgraded = time.time()
        await installation.buckets.workers.delete("gateway/old/1")
        await asleep(installation, "old")
        assert (await installation.logged("old", "goes to sleep")).timestamp.timestamp() > upgraded + 0.7
