"""The `process` runtime: engines as processes on this machine, reading a cached copy of the artifact."""

import asyncio
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from modelyard.artifacts.cache import Cache
from modelyard.artifacts.store import Store
from modelyard.domain.engines.sizing import Hardware
from modelyard.domain.submissions.cold_start import ColdStart
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.domain.submissions.ids import resource_name
from modelyard.runtimes.commands import engine_command
from modelyard.runtimes.compile_cache import model_folder, takes_relative_path
from modelyard.runtimes.local.devices import local_hardware
from modelyard.runtimes.local.engine_process import EngineProcess
from modelyard.runtimes.local.memory_use import gpu_memory_of, main_memory_of
from modelyard.runtimes.local.spare_engine import SpareEngine
from modelyard.runtimes.runtime import Crash, EngineStatus, OnBytes
from modelyard.runtimes.spec import EngineSpec
from modelyard.settings import Settings
from modelyard.settings.home import write_private
from modelyard.system.file_locks import locked
from modelyard.system.ports import free_port

_HOST = "127.0.0.1"
_POLL = 0.2


def stop_every_engine(home: Path) -> None:
    """For a stack that is going down. The deployer starts them again when it is back."""
    with ThreadPoolExecutor(16) as pool:
        replicas = map(EngineProcess, home.glob("engines/*/*/replica-*"))
        list(pool.map(EngineProcess.stop, [SpareEngine(home).process, *replicas]))


class ProcessRuntime:
    name = "process"

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._root = settings.home / "engines" / store.installation
        self._cache = Cache.in_home(settings.home, store)

    async def hardware(self) -> Hardware:
        return await asyncio.to_thread(local_hardware, self._settings)

    def resource_name(self, engine_id: str) -> str:
        return resource_name(engine_id)

    async def start(self, spec: EngineSpec, on_bytes: OnBytes) -> None:
        since = time.monotonic()
        copy = self._cache.whole_copy(spec.artifact) if spec.is_restart else None
        model = copy or await self._cache.fetch(spec.artifact, on_bytes)
        starting = asyncio.create_task(asyncio.to_thread(self._start, spec, model, time.monotonic() - since))
        try:
            await asyncio.shield(starting)
        finally:
            # A thread cannot be cancelled, and whoever undoes this start must find all that it made.
            await asyncio.wait([starting])

    async def fetch_adapter(self, engine_id: str, url: str, adapter: ArtifactRef) -> str:
        return str(self._cache.whole_copy(adapter) or await self._cache.fetch(adapter, lambda done, total: None))

    async def observe(self, engine_id: str, replicas: int) -> EngineStatus:
        found = [self._replica(engine_id, number).observe() for number in range(replicas)]
        urls = tuple(one for one in found if isinstance(one, str))
        crashes = tuple(one for one in found if isinstance(one, Crash))
        spares = [spare.observe() for spare in self._beyond(engine_id, replicas)]
        return EngineStatus(
            intact=len(urls) == replicas,
            leaving=tuple(one for one in spares if isinstance(one, str)),
            urls=urls,
            up=len(urls),
            launched=True,
            crashes=crashes,
            blocker=crashes[0].error if crashes else None,
        )

    async def changed(self, timeout: float) -> None:
        await asyncio.sleep(min(timeout, _POLL))

    async def last_output(self, engine_id: str) -> str:
        return self._replica(engine_id, 0).last_output()

    async def cold_start(self, engine_id: str, url: str) -> ColdStart:
        replica = self._at(engine_id, url)
        return replica.cold_start() if replica else ColdStart()

    async def stop(self, engine_id: str) -> bool:
        return await asyncio.to_thread(self._stop, self._root / resource_name(engine_id))

    async def stop_replica(self, engine_id: str, url: str, *, is_hung: bool) -> None:
        if replica := self._at(engine_id, url):
            await asyncio.to_thread(partial(replica.stop, grace=0) if is_hung else replica.stop)

    async def cpu_seconds(self, engine_id: str, url: str) -> float | None:
        replica = self._at(engine_id, url)
        return await asyncio.to_thread(replica.cpu_seconds) if replica else None

    async def memory_used(self, engine_id: str, url: str, *, on_gpu: bool) -> int | None:
        replica, measure = self._at(engine_id, url), gpu_memory_of if on_gpu else main_memory_of
        return await asyncio.to_thread(measure, replica.processes()) if replica else None

    async def engines(self) -> list[str]:
        found = []
        for file in self._root.glob("*/submission"):
            with suppress(FileNotFoundError):
                found.append(file.read_text())
        return sorted(filter(None, found))

    async def cached(self) -> list[ArtifactRef]:
        return self._cache.artifacts()

    async def evict(self, artifact: ArtifactRef) -> None:
        await asyncio.to_thread(self._cache.evict, artifact)

    async def close(self) -> None:
        """It holds nothing open."""

    def _beyond(self, engine_id: str, replicas: int) -> list[EngineProcess]:
        folders = (self._root / resource_name(engine_id)).glob("replica-*")
        return [EngineProcess(folder) for folder in folders if int(folder.name.removeprefix("replica-")) >= replicas]

    def _at(self, engine_id: str, url: str) -> EngineProcess | None:
        return next((replica for replica in self._beyond(engine_id, 0) if replica.observe() == url), None)

    def _replica(self, engine_id: str, number: int) -> EngineProcess:
        return EngineProcess(self._root / resource_name(engine_id) / f"replica-{number}")

    def _start(self, spec: EngineSpec, model: Path, fetching: float) -> None:
        folder, program = self._root / resource_name(spec.engine_id), self._settings.vllm_command
        links = {model_folder(spec): model} if spec.engine == "vllm" and takes_relative_path(program) else {}
        path = next(iter(links), str(model))
        with locked(self._root / "lock"):
            for spare in self._beyond(spec.engine_id, len(spec.replicas)):
                if not spare.is_running:
                    shutil.rmtree(spare.folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)
            write_private(folder / "submission", spec.engine_id)
            for number in range(len(spec.replicas)):
                replica = self._replica(spec.engine_id, number)
                if not replica.is_running:
                    port = free_port()
                    command = engine_command(spec, number, path, _HOST, port, program)
                    url = f"http://{_HOST}:{port}"
                    if links or not SpareEngine(self._settings.home).become(replica, command, url, fetching):
                        replica.start(command, url, fetching, links)

    def _stop(self, folder: Path) -> bool:
        existed = folder.exists()
        while folder.exists():
            for replica in folder.glob("replica-*"):
                EngineProcess(replica).stop()
            # Under the lock, because a stalled deployer may be starting one again.
            with locked(self._root / "lock"), suppress(FileNotFoundError):
                if not any(EngineProcess(replica).is_running for replica in folder.glob("replica-*")):
                    shutil.rmtree(folder)
        return existed
