"""Real services inside the test's own event loop, with a scripted engine and artifacts that the test stores."""

import asyncio
import hashlib
import importlib
import json
from contextlib import asynccontextmanager, suppress

import pytest

from modelyard.artifacts.manifest import Manifest
from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.overrides import Overrides
from modelyard.runtimes.local.runtime import stop_every_engine
from modelyard.workers.service import running
from tests.support import samples
from tests.support.buckets import Buckets
from tests.support.models import save_tokenizer
from tests.support.ports import held_port
from tests.support.scripted_engine import Orders
from tests.support.waiting import eventually

KEY = "test-key"


class Installation:
    def __init__(self, settings, broker, store, folder):
        self.broker, self.store, self.orders = broker, store, Orders(folder / "orders")
        self.buckets = Buckets(broker)
        quick = {"reconcile_interval": 0.2, "sweep_interval": 3600, "artifact_retention": 0, "port": held_port()}
        chosen = {"engine": "vllm", "vllm_command": self.orders.command, "admin_key": KEY, "engine_memory": "64GiB"}
        self.settings = type(settings)(**dict(settings) | quick | chosen)
        save_tokenizer(folder)
        self.tokenizer = (folder / "tokenizer.json").read_bytes()

    @asynccontextmanager
    async def services(self, *names, **changes):
        """Each in a task of its own, so that a test's failure is not wrapped in their task groups."""
        settings, stop = self.settings.model_copy(update=changes), asyncio.Event()
        started = []

        async def host(name):
            async with running(name, importlib.import_module(f"modelyard_{name}.service").setup, settings) as service:
                started.append(service)
                await stop.wait()

        hosts = [asyncio.create_task(host(name)) for name in names]
        try:
            await eventually(lambda: len(started) == len(names) or any(task.done() for task in hosts))
            yield started
        finally:
            stop.set()
            await asyncio.gather(*hosts)

    async def upload(self, name, artifact=None, replicas=1, asked=None, adapter=None, **fields):
        """As an uploader would leave it. `adapter` is a rank and a behaviour of the scripted engine."""
        await self.broker.events.append(name, samples.submitted(replicas=replicas, **asked or {}))
        ref = await self._store(name, artifact or name, "tokenizer.json", self.tokenizer)
        if adapter:
            config = json.dumps({"r": adapter[0], "scripted": adapter[1]}).encode()
            own = await self._store(name, f"adapter of {name}", "adapter_config.json", config)
            sizes = {"rank": adapter[0], "parameters": 1000 * adapter[0], "parameters_per_rank": 1000}
            fields["adapter"] = ev.Adapter(artifact=own, uri=self.store.uri(own), **sizes)
        await self.broker.events.append(name, samples.uploaded(artifact=ref, **fields))
        return ref

    async def _store(self, user, content, file_name, body):
        address = hashlib.sha256(content.encode()).hexdigest()[:32]
        ref = ev.ArtifactRef(address=address, generation=(await self.buckets.artifacts.join(address, user)).generation)
        file = await asyncio.to_thread(self.store.put, ref, file_name, body)
        await asyncio.to_thread(self.store.put_manifest, ref, Manifest(files=[file]))
        await self.buckets.artifacts.mark_ready(ref)
        return ref

    async def serve(self, name, **options):
        """With a deployer running, and no checker."""
        await self.upload(name, **options)
        await self.event(name, ev.Deployed)
        await self.pass_checks(name)

    async def pass_checks(self, name):
        for event in (samples.checked(), ev.Profiled(), ev.Scored()):
            await self.broker.events.append(name, event)

    async def event(self, name, kind):
        async def found():
            state = await self.broker.events.state(name)
            assert kind in (ev.Failed, ev.TornDown) or not state.get(ev.Failed), state.get(ev.Failed)
            return state.get(kind)

        return await eventually(found, what=f"{kind.event_name} of {name}")

    async def condition(self, name, ready, alert=None):
        """Waits for that many ready replicas, and an alert of that code or none."""

        async def reached():
            found = await self.buckets.conditions.get(name)
            assert not (await self.broker.events.state(name)).get(ev.Failed)
            return found and (found.ready, found.alert and found.alert.code) == (ready, alert) and found

        return await eventually(reached, what=f"{ready} ready replicas of {name}, and the alert {alert}")

    async def logged(self, name, text):
        async def found():
            return [line for line in await self.broker.journal.lines(name) if text in line.entry]

        return (await eventually(found, what=f"{text!r} in the log of {name}"))[0]

    async def override(self, name, **fields):
        await self.buckets.overrides.put(name, Overrides(**fields))

    async def tear_down(self, name):
        await self.broker.events.append(name, ev.TeardownRequested())
        return await self.event(name, ev.TornDown)

    async def remains(self):
        """Everything that exists for any submission."""
        ledger, home = await self.buckets.ledger.get(SINGLE_ROW), self.settings.home
        return [
            *(pid for file in self.orders.folder.glob("*.starts") for pid in self.orders.running(file.stem)),
            *(ledger.reservations if ledger else []),
            *await self.buckets.engines.items(),
            *await self.buckets.last_use.items(),
            *await self.buckets.endpoints.items(),
            *await self.buckets.conditions.items(),
            *await self.buckets.tokens.items(),
            *await asyncio.to_thread(self.store.sizes),
            *await asyncio.to_thread(self.store.open_uploads),
            *home.glob("cache/*/*"),
            *home.glob("engines/*/m-*"),
        ]

    async def nothing_remains(self):
        async def nothing():
            return not await self.remains()

        with suppress(AssertionError):
            return await eventually(nothing)
        pytest.fail(f"There remains {await self.remains()}")


@pytest.fixture
def installation(settings, broker, store, tmp_path, monkeypatch):
    # The machine's own GPUs stay out of it.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    yield Installation(settings, broker, store, tmp_path)
    stop_every_engine(settings.home)
