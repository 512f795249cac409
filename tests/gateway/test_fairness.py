import asyncio
import json
from contextlib import ExitStack

import pytest

from modelyard.errors import ModelyardError
from modelyard_gateway.http.chat_slots import ChatSlots
from tests.support.installation import KEY
from tests.support.waiting import eventually

HI = {"chat_history": [{"sender": "user", "message": "hi"}]}


@pytest.fixture
def gateway_settings():
    return {"max_chats": 4}


def admitted(slots, held, chats):
    count = 0
    for key, model in chats:
        try:
            held.enter_context(slots.take(key, model))
            count += 1
        except ModelyardError as error:
            assert error.code == "too_many_chats"
    return count


@pytest.mark.parametrize(
    ("greedy", "least"),
    [
        ([("app", "hung")] * 200, 49),
        ([("stalled", "prod")] * 200, 49),
        ([(f"key {n}", "hung") for n in range(200)], 33),
        ([("stalled", f"model {n}") for n in range(200)], 33),
    ],
    ids=["one model", "one key", "one model with many keys", "one key with many models"],
)
def test_whoever_holds_every_slot_gives_up_a_share_and_cannot_take_it_back(greedy, least):
    slots = ChatSlots(100)
    with ExitStack() as held:
        assert admitted(slots, held, greedy) == 100
        assert least <= admitted(slots, held, [("app", "prod")] * 100) <= 50
        assert (admitted(slots, held, greedy[:1] * 100), len(slots)) == (0, 100)
    assert len(slots) == 0


async def test_a_hung_model_does_not_take_the_slots_of_another(api, installation):
    async with installation.services("deployer"):
        await asyncio.gather(installation.serve("hung"), installation.serve("prod"))
    installation.orders.give("hung", "hang")
    chats = [asyncio.create_task(api.call("POST", "/models/hung/chat", HI)) for _ in range(4)]
    await eventually(lambda: installation.orders.chats_by_pid("hung").total() == 4)
    assert await api.refused("POST", "/models/hung/chat", HI) == (429, "too_many_chats")
    await api.ok("POST", "/models/prod/chat", HI)
    await eventually(lambda: installation.orders.hangups("hung") == 1)
    installation.orders.lift("hung", "hang")
    assert sorted(status for status, _ in await asyncio.gather(*chats)) == [200, 200, 200, 429]


async def send(api, path, body, length):
    reader, writer = await asyncio.open_connection("127.0.0.1", api.settings.port)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {length}\r\n\r\n"
    writer.write(head.encode() + body)
    return reader, writer


async def test_half_a_body_is_given_up_after_a_deadline(api, monkeypatch):
    monkeypatch.setattr("modelyard_gateway.http.bodies._READ_TIMEOUT", 0.2)
    reader, writer = await send(api, "/models/a/chat", b'{"memory": ', 100)
    answer = await reader.read()
    writer.close()
    assert (answer.split()[1], b"request_timeout" in answer) == (b"408", True)


@pytest.mark.parametrize("gateway_settings", [{"max_chats": 1}])
async def test_a_stream_that_is_never_read_gives_its_slot_back(api, installation, monkeypatch):
    monkeypatch.setattr("modelyard_gateway.chat.routes._WRITE_TIMEOUT", 0.2)
    async with installation.services("deployer"):
        await installation.serve("a")
    # More than the sockets' buffers hold.
    installation.orders.give("a", "say", "word " * 400_000)
    body = json.dumps({"model": "a", "stream": True, "n": 8, "messages": [{"role": "user", "content": "hi"}]}).encode()
    reader, writer = await send(api, "/v1/chat/completions", body, len(body))
    assert b"200" in await reader.readline()
    installation.orders.lift("a", "say")

    async def is_free():
        return (await api.call("POST", "/models/a/chat", HI))[0] == 200

    await eventually(is_free)
    writer.close()
