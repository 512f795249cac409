"""Chats go on while replicas die, hang, are scaled away or are replaced, and while NATS or the store is away."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from modelyard.broker.buckets.rows import Endpoints
from modelyard.domain.submissions import events as ev
from modelyard.inference.engine_client import EngineClient
from tests.support.installation import KEY
from tests.support.ports import held_port
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def gateway_settings():
    return {}


def saying(*messages):
    return {"chat_history": [{"sender": "user", "message": str(message)} for message in messages]}


@asynccontextmanager
async def steady_chats(api, model):
    """Gives the statuses so far. Whole and streamed chats take turns."""
    statuses = []

    async def user(number):
        while True:
            statuses.append((await api.call("POST", f"/models/{model}/chat", saying(number, len(statuses))))[0])
            request = {"model": model, "stream": True, "messages": [{"role": "user", "content": str(number)}]}
            async with api.session.post("/v1/chat/completions", json=request) as answer:
                statuses.append("error" if "error" in await answer.text() else answer.status)

    async def more(count):
        goal = len(statuses) + count
        await eventually(lambda: len(statuses) >= goal)

    users = [asyncio.create_task(user(number)) for number in range(6)]
    try:
        await more(12)
        yield
        await more(24)
    finally:
        for task in users:
            task.cancel()
        await asyncio.gather(*users, return_exceptions=True)
    assert set(statuses) == {200}


@pytest.mark.parametrize("fault", ["kill", "hang"])
async def test_no_chat_fails_when_one_of_two_replicas_dies_or_hangs(api, installation, monkeypatch, fault):
    monkeypatch.setattr("modelyard_deployer.replica_watch._ROUND", 0.5)
    orders = installation.orders
    orders.give("a", "takes", "0.1")
    async with installation.services("deployer"):
        await installation.serve("a", replicas=2)
        async with steady_chats(api, "a"):
            victim = orders.running("a")[0]
            await eventually(lambda: orders.chats_by_pid("a")[victim])
            os.kill(victim, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            await eventually(lambda: len(orders.chats_by_pid("a")) == 3)


async def test_a_conversation_stays_on_its_replica_until_that_is_busier(api, installation):
    orders = installation.orders
    async with installation.services("deployer"):
        await installation.serve("a", replicas=2)
        for turns in range(1, 7):
            await api.ok("POST", "/models/a/chat", saying(*range(turns)))
        assert list(orders.chats_by_pid("a").values()) == [6]
        orders.give("a", "hang")
        chats = [asyncio.create_task(api.ok("POST", "/models/a/chat", saying(0))) for _ in range(8)]
        await eventually(lambda: orders.chats_by_pid("a").total() == 14)
        orders.lift("a", "hang")
        await asyncio.gather(*chats)
    assert sorted(orders.chats_by_pid("a").values()) == [3, 11]


async def test_a_chat_leaves_a_replica_that_is_gone_without_closing_its_connection(api, installation, monkeypatch):
    monkeypatch.setattr("modelyard.inference.balancer._LOST_AFTER", 0)
    async with installation.services("deployer"):
        await installation.serve("a")
    real, connections = await installation.buckets.endpoints.get("a"), []
    async with await asyncio.start_server(lambda _, writer: connections.append(writer), "127.0.0.1", 0) as silent:
        url = f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}"
        await installation.buckets.endpoints.put("a", Endpoints(urls=[url]))
        chat = asyncio.create_task(api.ok("POST", "/models/a/chat", saying("hi")))
        await eventually(lambda: connections)
        await installation.buckets.endpoints.put("a", real)
        assert (await chat)["model_output"] == "reply 1"
        connections[0].close()


async def long_chats(api, installation, name, via, count):
    """Chats that last until the order `hang` is lifted."""
    installation.orders.give(name, "hang")
    chats = [asyncio.create_task(api.ok("POST", f"/models/{via}/chat", saying(n))) for n in range(count)]
    await eventually(lambda: installation.orders.chats_by_pid(name).total() == count)
    return asyncio.gather(*chats)


async def test_a_replica_that_is_scaled_away_first_leaves_routing_and_then_ends_its_chats(api, installation):
    orders = installation.orders
    async with installation.services("deployer"):
        await installation.serve("a", replicas=2)
        chats = await long_chats(api, installation, "a", "a", 6)
        await api.ok("POST", "/models/a/scale", {"replicas": 1})
        await eventually(lambda: orders.scrapes("a") >= 3)
        endpoints = await installation.buckets.endpoints.get("a")
        assert (len(endpoints.urls), len(endpoints.draining), len(orders.running("a"))) == (1, 1, 2)
        assert len((await installation.buckets.ledger.get("only")).find("a").devices) == 2
        orders.lift("a", "hang")
        await chats
        await eventually(lambda: len(orders.running("a")) == 1)
    # None was cut and sent again.
    assert orders.chats_by_pid("a").total() == 6


async def test_a_replica_whose_chats_never_end_is_stopped_after_the_chat_timeout(api, installation):
    async with installation.services("deployer", chat_timeout=1):
        await installation.serve("a", replicas=2)
        chats = await long_chats(api, installation, "a", "a", 6)
        await api.ok("POST", "/models/a/scale", {"replicas": 1})
        await eventually(lambda: len(installation.orders.running("a")) == 1)
        installation.orders.lift("a", "hang")
        await chats


async def test_a_replaced_model_ends_its_chats_and_no_chat_with_the_alias_fails(api, installation):
    asked = {"alias": "prod", "replace": True}
    async with installation.services("deployer", "reaper", deactivation_grace=0):
        await installation.serve("old", asked=asked)
        await installation.logged("old", "prod now names it")
        chats = await long_chats(api, installation, "old", "prod", 2)
        await installation.serve("new", asked=asked)
        await installation.event("old", ev.TeardownRequested)
        await eventually(lambda: installation.orders.scrapes("old") >= 3)
        installation.orders.lift("old", "hang")
        assert [reply["submission_id"] for reply in await chats] == ["old", "old"]
        await installation.event("old", ev.TornDown)
        async with steady_chats(api, "prod"):
            await installation.serve("newer", asked=asked)
            await installation.event("new", ev.TornDown)


def session_for(installation, key=KEY):
    url = f"http://127.0.0.1:{installation.settings.port}"
    return aiohttp.ClientSession(url, headers={"Authorization": f"Bearer {key}"})


async def status_of(session, method, path, body=None):
    async with session.request(method, path, json=body) as answer:
        return answer.status


async def test_a_stopping_gateway_ends_its_chats(installation):
    async with installation.services("deployer"), session_for(installation) as session:
        await installation.serve("a")
        installation.orders.give("a", "takes", "3")
        async with installation.services("gateway", drain_timeout=0):
            chat = asyncio.create_task(status_of(session, "POST", "/models/a/chat", saying("hi")))
            await eventually(lambda: installation.orders.chats_by_pid("a"))
        assert await chat == 200


async def test_a_gateway_without_the_store_chats_from_cached_files_or_is_unready(installation, tmp_path):
    async with installation.services("deployer"):
        await installation.serve("a")
    away = {"s3_endpoint": f"http://127.0.0.1:{held_port()}"}
    async with session_for(installation) as session:

        async def readiness():
            async with session.get("/readyz") as answer:
                code = (await answer.json()).get("error", {}).get("code", "ready")
                return code != "starting" and code

        async with installation.services("gateway", **away):
            assert await eventually(readiness) == "ready"
            assert await status_of(session, "POST", "/models/a/chat", saying("hi")) == 200
        async with installation.services("gateway", home=tmp_path / "new-pod", **away):
            assert await eventually(readiness) == "store_unreachable"


async def test_chats_go_on_while_nats_is_away_and_a_revoked_key_stays_out(
    api, installation, key_for, nats, monkeypatch
):
    async with installation.services("deployer"):
        await installation.serve("a")
    await api.ok("PUT", "/aliases/prod", {"submission_id": "a"})
    app, revoked = await key_for("app", "app", requests_per_minute=1000), await key_for("gone", "app")
    await api.ok("DELETE", f"/keys/{(await api.ok('GET', '/keys'))[1]['key_id']}")
    port = held_port()
    url = f"http://127.0.0.1:{port}"
    # A second gateway, which has never been asked about these keys or this model.
    async with installation.services("gateway", port=port) as [gateway], aiohttp.ClientSession(url) as session:
        other = type(api)(session, gateway.settings)

        async def is_ready():
            return (await other.call("GET", "/readyz"))[0] == 200

        await eventually(is_ready)
        nats.stop()
        try:
            await eventually(lambda: not gateway.broker.client.is_connected)
            assert (await other.ok("POST", "/models/prod/chat", saying("hi"), **app))["submission_id"] == "a"
            assert await other.refused("POST", "/models/prod/chat", saying("hi"), **revoked) == (401, "unauthorized")
            assert await other.refused("GET", "/v1/models", **app) == (503, "broker_unavailable")
        finally:
            await asyncio.to_thread(nats.start)


async def test_a_connection_is_not_reused_when_vllm_is_about_to_close_it(installation):
    ports = []

    async def version(request):
        ports.append(request.transport.get_extra_info("peername")[1])
        return web.json_response({"version": "0"})

    app = web.Application()
    app.router.add_get("/version", version)
    async with TestServer(app) as server, installation.services("gateway") as [gateway]:
        engine = EngineClient(await gateway.open_http(), str(server.make_url("")), "a")
        await engine.version(timeout=60)
        # The pause is the subject here: vLLM closes a connection after 5 idle seconds.
        await asyncio.sleep(4)
        await engine.version(timeout=60)
    assert len(set(ports)) == 2
