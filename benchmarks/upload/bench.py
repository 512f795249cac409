"""Running one side once: a real uploader process, or a peer, against the same Hub and the same MinIO."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import asynccontextmanager
from typing import NamedTuple

from benchmarks.upload.gauges import Peaks
from modelyard.artifacts.s3 import S3Access
from modelyard.artifacts.store import Store
from modelyard.domain.submissions import events as ev
from tests.support.waiting import eventually

SERVE = """
import asyncio
from modelyard.settings import Settings
from modelyard.workers.service import serve
from modelyard_uploader.service import setup
asyncio.run(serve("uploader", setup, Settings()))
"""


class Run(NamedTuple):
    seconds: float
    memory: int
    disk: int


class Bench:
    def __init__(self, folder, settings, broker, s5cmd, variables):
        self.store = Store(S3Access.of(settings), broker.installation)
        self.store.probe(write=True)
        self._folder = folder
        self._broker = broker
        self._s5cmd = s5cmd
        self._home = settings.home
        self._log = folder / "log"
        keys = {
            "AWS_ACCESS_KEY_ID": self.store.access.access_key,
            "AWS_SECRET_ACCESS_KEY": self.store.access.secret_key,
        }
        own = {"MODELYARD_HOME": str(self._home), "HF_HOME": str(folder / "hf"), "AWS_REGION": "us-east-1"}
        theirs = {name: value for name, value in os.environ.items() if not name.startswith(("MODELYARD_", "HF_TOKEN"))}
        self._environment = theirs | variables | keys | own

    @asynccontextmanager
    async def uploader(self, warming_repo, checkout=None, **settings):
        """Warm: it has prepared one tiny model. With a `checkout`, it runs the code in that folder."""
        variables = self._environment | {f"MODELYARD_{name.upper()}": str(value) for name, value in settings.items()}
        if checkout:
            variables["PYTHONPATH"] = os.pathsep.join(str(checkout / one) for one in ("shared", "services/uploader"))
        with self._log.open("ab") as log:
            self._uploader = subprocess.Popen([sys.executable, "-c", SERVE], env=variables, stdout=log, stderr=log)
        try:
            await self.ours(warming_repo)
            yield
        finally:
            self._uploader.terminate()
            await asyncio.to_thread(self._uploader.wait)

    async def submit(self, repo, **fields):
        """From publishing `submitted` to seeing the event that follows it."""
        submission_id = uuid.uuid4().hex

        async def ended():
            state = await self._broker.events.state(submission_id)
            return state.get(ev.Uploaded) or state.get(ev.Failed)

        seen = asyncio.Event()

        async def on_event(message):
            if ".submitted." not in message.subject:
                seen.set()

        watch = await self._broker.client.subscribe(f"modelyard.*.{submission_id}", cb=on_event)
        with Peaks(self._uploader.pid, self._home) as peaks:
            started = time.monotonic()
            await self._broker.events.append(submission_id, ev.Submitted(model_repo=repo, **fields))
            await asyncio.wait_for(seen.wait(), 1800)
            seconds = time.monotonic() - started
        await watch.unsubscribe()
        return Run(seconds, peaks.memory, peaks.disk), await eventually(ended)

    async def ours(self, repo, then=None, **fields):
        """Leaves nothing to reuse. `then` runs while the artifact is still there."""
        run, uploaded = await self.submit(repo, **fields)
        if not isinstance(uploaded, ev.Uploaded) or uploaded.reused:
            raise RuntimeError(f"{repo} was not prepared afresh: {uploaded}")
        if then:
            await then(uploaded)
        await asyncio.to_thread(self.store.delete, uploaded.artifact)
        os.sync()
        return run

    async def peer(self, side, repo, endpoint=None, source=None):
        work, ref = self._folder / "peer", ev.ArtifactRef(address="0" * 16, generation=1)
        work.mkdir()
        arguments = [
            side,
            repo,
            source or work,
            self._s5cmd,
            endpoint or self.store.access.endpoint,
            self.store.uri(ref),
        ]
        command = [sys.executable, "-m", "benchmarks.upload.peers", *map(str, arguments)]
        with self._log.open("ab") as log:
            process = subprocess.Popen(command, env=self._environment, stdout=subprocess.PIPE, stderr=log)
        with Peaks(process.pid, work) as peaks:
            output, _ = await asyncio.to_thread(process.communicate)
        if process.returncode:
            raise RuntimeError(f"The peer {side!r} failed:\n{self._log.read_text()[-3000:]}")
        shutil.rmtree(work)
        await asyncio.to_thread(self.store.delete, ref)
        os.sync()
        return Run(float(output.split()[-1]), peaks.memory, peaks.disk)
