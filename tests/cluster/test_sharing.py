"""Shared engines, adapters and sleep on both runtimes, against a real API server and its controllers."""

import asyncio
import time

import aiohttp
import pytest

from modelyard.domain.submissions import events as ev
from tests.support.engine_pods import backing_off, container, pod_status, unschedulable
from tests.support.installation import KEY
from tests.support.waiting import eventually

pytestmark = pytest.mark.parametrize("runtime", ["kubernetes", "kserve"])
HI = {"chat_history": [{"sender": "User", "message": "Hi"}], "user_name": "User"}


@pytest.fixture
async def chat(cluster, installation):
    url, headers = f"http://127.0.0.1:{installation.settings.port}", {"Authorization": f"Bearer {KEY}"}
    async with installation.services("gateway"), aiohttp.ClientSession(url, headers=headers) as session:

        async def reply(name):
            async with session.post(f"/models/{name}/chat", json=HI) as answer:
                return (await answer.json()).get("model_output")

        yield reply


async def phase_is(installation, engine_id, phase):
    async def reached():
        return (await installation.buckets.engines.get(engine_id)).phase == phase

    await eventually(reached, what=f"{engine_id} to be {phase}")


async def test_an_adapter_and_its_base_share_pods_that_go_with_the_last_user(cluster, installation, chat):
    async def set_fetcher_crashing(engine_is_ready):
        engine = container(cluster.engine, ready=engine_is_ready, running={})
        return await cluster.set_status("tuned", pod_status(engine, backing_off("fetch-adapters")))

    async with cluster.services(max_restarts=0, max_attempts=1):
        first = await cluster.deploy("tuned", artifact="base", adapter=(8, "works"))
        await installation.pass_checks("tuned")
        adapter = (await installation.event("tuned", ev.Uploaded)).adapter.name

        # A fetcher that is down holds up only new adapters, and is nobody's fault.
        cluster.stop_fetchers()
        await set_fetcher_crashing(engine_is_ready=True)
        await installation.serve("base")
        second = await installation.event("base", ev.Deployed)
        assert (second.engine_id, second.resource_name) == ("tuned", first.resource_name)
        assert await cluster.left("base") == []
        assert (await eventually(lambda: chat("tuned"))).endswith(f"of {adapter}")
        assert adapter not in await eventually(lambda: chat("base"))
        await installation.upload("late", artifact="base", adapter=(4, "works"))
        await installation.logged("late", "fetch-adapters at")
        old = await set_fetcher_crashing(engine_is_ready=False)
        await installation.condition("tuned", 0, "adapter_fetcher_down")
        assert not any(user.crashes for user in (await installation.buckets.engines.get("tuned")).users)

        await cluster.run("delete", "pod", old["metadata"]["name"])
        url = await cluster.serve("tuned", await cluster.one("pods", "tuned", other_than=old))
        await installation.event("late", ev.Deployed)
        await installation.condition("tuned", 1)
        assert (await installation.buckets.endpoints.get("tuned")).urls == [url]
        assert installation.orders.adapter_calls("tuned").count(["load", adapter]) == 2

        workload = await cluster.one(cluster.workload, "tuned")
        for name in ("tuned", "late"):
            await installation.tear_down(name)
        await eventually(lambda: ["unload", adapter] in installation.orders.adapter_calls("tuned"))
        assert (await cluster.one(cluster.workload, "tuned"))["metadata"]["uid"] == workload["metadata"]["uid"]
        assert await eventually(lambda: chat("base"))

        assert f"engine {first.resource_name}" in (await installation.tear_down("base")).removed
        assert await cluster.left("tuned") == []
        cluster.close()
        await installation.nothing_remains()


async def test_the_longest_idle_engine_of_its_node_type_sleeps_for_a_pod_without_a_node(
    cluster, installation, chat, monkeypatch
):
    # The test plays the scheduler, and may be slower than one.
    monkeypatch.setattr("modelyard_deployer.sleeping.sleeper._SCHEDULING", 600)
    async with cluster.services(evict_after=0):
        for name, hardware in (("elsewhere", "H100"), ("oldest", "L4"), ("newer", "L4")):
            await cluster.deploy(name, asked={"hardware": hardware})
            await installation.pass_checks(name)

        async def all_may_sleep():
            engines = (await installation.buckets.engines.items()).values()
            return all(time.time() > 2 * one.ready_at - one.started_at + 2 for one in engines)

        await eventually(all_may_sleep)
        await installation.upload("waiter", asked={"hardware": "L4"})
        await cluster.set_status("waiter", unschedulable())
        await phase_is(installation, "oldest", "asleep")
        await cluster.serve("waiter")
        await installation.event("waiter", ev.Deployed)
        assert [bool(await cluster.left(name)) for name in ("elsewhere", "oldest", "newer")] == [True, False, True]
        assert (await installation.broker.events.state("oldest")).status == "deployed"

        reply = asyncio.create_task(chat("oldest"))
        await cluster.serve("oldest")
        assert await reply
        await installation.condition("oldest", 1)
