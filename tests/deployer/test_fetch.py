import asyncio
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from modelyard.artifacts.cache import files_of
from modelyard.artifacts.manifest import Manifest
from modelyard.artifacts.store import Store
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.errors import ModelyardError, OperatorError, OutageError, SubmissionError, TransientError
from modelyard.runtimes.kubernetes.adapters import fetch_adapter
from tests.support.adapter_fetcher import keys_of, start_fetcher
from tests.support.ports import held_port
from tests.support.samples import ADAPTER, manifest_of
from tests.support.waiting import eventually


@pytest.mark.slow
async def test_the_init_container_fills_and_cleans_its_volume_and_its_status_says_whose_fault(
    installation, minio, tmp_path
):
    store, volume = installation.store, tmp_path / "volume"
    old, new = await installation.upload("old"), await installation.upload("new")

    async def fetch(ref, **changes):
        command = [sys.executable, "-m", "modelyard.artifacts.fetch", store.installation, str(ref), volume]
        variables = os.environ | minio.variables | {"MODELYARD_S3_BUCKET": store.access.bucket} | changes
        done = await asyncio.to_thread(subprocess.run, command, env=variables, capture_output=True, text=True)
        return done.returncode, done.stderr.partition(":")[0]

    assert await fetch(old) == (0, "")
    store.delete(old)
    assert await fetch(new) == (0, "")
    assert list(volume.rglob("tokenizer.json")) == [volume / store.installation / files_of(new) / "tokenizer.json"]
    assert (volume / store.installation / "compiled").is_dir()
    assert await fetch(old) == (1, "artifact_missing")
    assert await fetch(new, MODELYARD_S3_SECRET_KEY="wrong") == (78, "store_denied")


class Fetcher:
    """The adapters' container, beside an engine that only lists its models."""

    def __init__(self, store, folder):
        self.store, self.folder, self.port, self.loaded = store, folder, held_port(), ["engine"]
        self.engine = RawTestServer(self._models)
        self.process = None

    async def start(self, **changes):
        access = replace(self.store.access, addressing=None)
        site = {"installation": self.store.installation, "store": access, "fetch_image": "modelyard:1"}
        pod = manifest_of(model={"adapter": ADAPTER}, **site)["Deployment"]["spec"]["template"]["spec"]
        where = (self.folder, "127.0.0.1", self.port, f"http://127.0.0.1:{self.engine.port}")
        self.process = await asyncio.to_thread(start_fetcher, pod["containers"][1], *where, keys_of(access) | changes)

    async def fetch(self, ref):
        try:
            return Path(await fetch_adapter(f"http://127.0.0.1:{self.port}", ref))
        except ModelyardError as error:
            return type(error), error.code

    async def _models(self, _):
        return web.json_response({"data": [{"id": name} for name in self.loaded]})


@pytest.fixture
async def fetcher(store, tmp_path):
    made = Fetcher(store, tmp_path / "adapters")
    async with made.engine:
        yield made
        # First, because the engine's server waits a minute for a connection that opens while it closes.
        made.process.kill()
        made.process.wait()


def stored(store, digit):
    ref = ArtifactRef(address=digit * 32, generation=1)
    store.put_manifest(ref, Manifest(files=[store.put(ref, "weights", digit.encode())]))
    return ref


@pytest.mark.slow
async def test_adapters_are_copied_and_verified_and_an_error_keeps_its_type(fetcher, store):
    good, corrupt, other = stored(store, "a"), stored(store, "b"), stored(store, "c")
    store.put(corrupt, "weights", b"x")
    await fetcher.start()
    folder = await fetcher.fetch(good)
    assert (folder, (folder / "weights").read_text()) == (fetcher.folder / files_of(good), "a")
    assert await fetcher.fetch(corrupt) == (TransientError, "artifact_corrupt")
    assert await fetcher.fetch(stored(Store(store.access, "another"), "d")) == (SubmissionError, "artifact_missing")
    with pytest.raises(OutageError, match="400"):
        await fetch_adapter(f"http://127.0.0.1:{fetcher.port}", ArtifactRef.model_construct(address="..", generation=1))
    assert list(fetcher.folder.glob("*/files/*")) == [folder / "weights"]

    fetcher.process.terminate()
    assert await asyncio.to_thread(fetcher.process.wait) == 0
    assert await fetcher.fetch(good) == (OutageError, "adapter_fetcher_down")

    await fetcher.start(AWS_SECRET_ACCESS_KEY="wrong")
    assert await fetcher.fetch(other) == (OperatorError, "engine_store_failed")
    assert await fetcher.fetch(good) == folder


@pytest.mark.slow
async def test_a_copy_goes_once_its_artifact_is_gone_and_the_engine_has_unloaded_it(fetcher, store):
    await fetcher.start()
    refs = [stored(store, digit) for digit in "abc"]
    kept, loaded, gone = [await fetcher.fetch(ref) for ref in refs]
    fetcher.loaded.append(ADAPTER.model_copy(update={"artifact": refs[1]}).name)
    store.delete(refs[1])
    store.delete(refs[2])
    await fetcher.fetch(stored(store, "d"))
    await eventually(lambda: not gone.parent.exists())
    assert (kept.exists(), loaded.exists()) == (True, True)

    fetcher.loaded.pop()
    await fetcher.fetch(stored(store, "e"))
    await eventually(lambda: not loaded.parent.exists())
    assert kept.exists()
