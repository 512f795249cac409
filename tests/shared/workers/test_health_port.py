"""What a kubelet sees of a service."""

import asyncio
import os
import signal
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import pytest
from pydantic import SecretStr

from modelyard.errors import OperatorError
from modelyard.system.cancellation import cancel_until_done
from modelyard.workers.service import running, serve
from modelyard.workers.stage import Stage
from tests.support import samples
from tests.support.ports import held_port
from tests.support.servers import minio_server
from tests.support.waiting import eventually

local_server = pytest.mark.skipif(
    bool(os.environ.get("MODELYARD_TEST_CONTAINERS")), reason="needs nats-server as a local program"
)


class Pod:
    def __init__(self, port):
        self._port = port
        self.stop = asyncio.Event()

    async def ask(self, path):
        """The status and the error's code."""
        try:
            async with aiohttp.request("GET", f"http://127.0.0.1:{self._port}{path}") as response:
                return response.status, (await response.json()).get("error", {}).get("code")
        except aiohttp.ClientConnectionError:
            return None

    async def turns(self, code):
        async def has_turned():
            return await self.ask("/readyz") == (503 if code else 200, code)

        await eventually(has_turned, what=f"/readyz to say {code}")
        assert await self.ask("/healthz") == (200, None)


async def idle(_):
    pass


@asynccontextmanager
async def pod_of(settings, setup=idle, **changes):
    settings = settings.model_copy(update={"health_port": held_port()} | changes)
    pod = Pod(settings.health_port)

    async def host():
        async with running("checker", setup, settings):
            await pod.stop.wait()

    hosting = asyncio.create_task(host())
    try:
        yield pod
    finally:
        await cancel_until_done(hosting, 10)
    assert await pod.ask("/healthz") is None


async def test_a_service_is_alive_but_unready_whenever_nats_is_away(settings, nats):
    nats.stop()
    async with pod_of(settings) as pod:
        for _ in range(2):
            await pod.turns("broker_unavailable")
            await asyncio.to_thread(nats.start)
            await pod.turns(None)
            nats.stop()


async def test_refused_credentials_are_the_reason(settings):
    url = SecretStr(settings.nats_url.get_secret_value().replace("@", "wrong@"))
    async with pod_of(settings, nats_url=url) as pod:
        await pod.turns("broker_denied")


@local_server
async def test_a_service_outlasts_a_server_that_refuses_it_for_a_while(settings, nats):
    config = Path(nats.launch.command[-1])
    original = config.read_text()
    async with pod_of(settings) as pod:
        await pod.turns(None)
        for text, code in ((original.replace("user: modelyard", "user: other"), "broker_denied"), (original, None)):
            nats.stop()
            config.write_text(text)
            await asyncio.to_thread(nats.start)
            await pod.turns(code)


@pytest.mark.slow
@local_server
async def test_a_server_that_falls_silent_is_given_up_and_found_again(settings, nats):
    async with pod_of(settings) as pod:
        await pod.turns(None)
        nats.process.send_signal(signal.SIGSTOP)
        await pod.turns("broker_unavailable")
        nats.process.send_signal(signal.SIGCONT)
        await pod.turns(None)


async def test_a_service_is_alive_but_unready_until_the_store_answers(settings, tmp_path):
    async def setup(service):
        service.open_store(write=False)

    store = minio_server(tmp_path)
    async with pod_of(type(settings)(**dict(settings) | store.settings), setup) as pod:
        await pod.turns("store_unreachable")
        with store:
            await pod.turns(None)


async def test_a_draining_service_stays_alive_until_its_job_is_done(settings, broker):
    begun, may_end = asyncio.Event(), asyncio.Event()

    async def work(_):
        begun.set()
        await may_end.wait()
        return samples.uploaded()

    async with pod_of(settings, lambda service: service.add_stage(Stage("upload", work)), drain_timeout=60) as pod:
        await broker.events.append("a_v1", samples.submitted())
        await begun.wait()
        pod.stop.set()
        await pod.turns("stopping")
        may_end.set()

        async def has_ended():
            return await pod.ask("/healthz") is None

        await eventually(has_ended)
    assert (await broker.events.state("a_v1")).due == "deploy"


async def test_a_service_that_has_started_is_heard_however_slow_its_way_to_nats(settings, broker, monkeypatch):
    async def answer(message):
        await message.respond(b"here")

    async def setup(service):
        transport, loop = service.broker.client._transport, asyncio.get_running_loop()
        write = transport.writelines
        monkeypatch.setattr(transport, "writelines", lambda lines: loop.call_later(0.2, write, lines))
        await service.broker.client.subscribe("anyone", cb=answer)

    async with running("arena", setup, settings):
        assert (await broker.client.request("anyone", timeout=30)).data == b"here"


async def test_a_taken_port_is_named(settings):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OperatorError, match="in use") as caught:
        async with running("checker", idle, settings.model_copy(update={"health_port": taken.getsockname()[1]})):
            pass
    assert "MODELYARD_HEALTH_PORT" in caught.value.hint


async def test_losing_nats_in_the_midst_of_starting_ends_the_service_with_a_code(settings, nats):
    async def setup(service):
        nats.stop()
        await service.broker.client.request("anyone", timeout=0.1)

    with pytest.raises(OperatorError) as caught:
        await serve("checker", setup, settings)
    assert caught.value.code == "broker_unavailable"
