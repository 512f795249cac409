"""What all of one uploader's jobs share: the store, the fork server, threads, scratch space and the shard slots."""

import asyncio
import shutil
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import ParamSpec, TypeVar

from modelyard.artifacts.store import Store
from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.buckets.hub_tokens import TokenCipher
from modelyard.errors import OperatorError
from modelyard.settings import Settings
from modelyard.system.file_locks import locked
from modelyard_uploader.buckets import Buckets
from modelyard_uploader.building.shard_task import FEWEST_CONNECTIONS, MOST_CONNECTIONS, SAVE_EVERY, Method
from modelyard_uploader.machine import Machine, Site, cores, detect
from modelyard_uploader.subprocesses.fork_client import ForkServer

P = ParamSpec("P")
T = TypeVar("T")

_MOST_THREADS = 8


def shards_in_flight(settings: Settings) -> int:
    return settings.upload_shards or min(max(cores(), 2), 32)


def store_connections(settings: Settings) -> int:
    """One connection for each of the service's threads. Each child process has its own pool."""
    return 2 * (shards_in_flight(settings) + settings.upload_slots + settings.inspect_slots)


class Resources:
    def __init__(self, settings: Settings, buckets: Buckets, store: Store, fork_server: ForkServer) -> None:
        self.settings = settings
        self.buckets = buckets
        self.cipher = TokenCipher(settings.token_key)
        self.store = store
        self.fork_server = fork_server
        self.shards = shards_in_flight(settings)
        self.shard_slots = asyncio.Semaphore(self.shards)
        self._scratch = (settings.scratch_dir or settings.home / "scratch").expanduser().absolute()
        self._machine: Machine | None = None
        # A separate pool: a slow Hub could otherwise use up the loop's threads, which the health probe needs.
        self._threads = ThreadPoolExecutor(store_connections(settings))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def method(self, share: float, gpus: tuple[str, ...] = ()) -> Method:
        """Options for a shard that is this share of its model. A model in one file gets what many shards would."""
        share = max(share, 1 / self.shards)
        threads = min(max(round(share * cores()), 1), _MOST_THREADS)
        connections = max(round(share * MOST_CONNECTIONS), FEWEST_CONNECTIONS)
        return Method(self.settings.fast_fp8, gpus, threads, connections, SAVE_EVERY)

    async def machine(self) -> Machine:
        self._machine = self._machine or await self.in_thread(detect, self.settings)
        return self._machine

    async def site(self) -> Site:
        return (await self.machine()).site(await self.buckets.hardware.get(SINGLE_ROW))

    def scratch_space(self) -> int:
        """What is free, and what a running calibration will give back. It blocks."""
        used = 0
        with suppress(OSError):
            used = sum(file.stat().st_size for file in self._scratch.glob("job-*/model/*"))
        folder = next(folder for folder in (self._scratch, *self._scratch.parents) if folder.exists())
        return shutil.disk_usage(folder).free + used

    async def in_thread(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self._threads.submit(call, *args, **kwargs))

    async def in_store(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A cancel waits for the call to end: nothing may reach the store after its job has stopped."""
        running = asyncio.wrap_future(self._threads.submit(call, *args, **kwargs))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.gather(running, return_exceptions=True)
            raise

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        """A folder for one job. Its lock tells `clear_scratch`, in any uploader, that the job is still running."""
        folder = self._scratch / f"job-{uuid.uuid4().hex}"
        with ExitStack() as held:
            try:
                held.enter_context(locked(folder.with_suffix(".lock")))
            except (PermissionError, NotADirectoryError, FileExistsError) as error:
                hint = "Set MODELYARD_SCRATCH_DIR to a folder that the uploader can write to."
                raise OperatorError("invalid_setting", f"There is no scratch space: {error}", hint) from None
            try:
                folder.mkdir(mode=0o700)
                yield folder
            finally:
                await self.in_store(partial(_remove, folder))

    async def clear_scratch(self) -> None:
        """Remove what crashed uploaders left."""
        for folder in self._scratch.glob("job-" + "?" * 32):
            with suppress(BlockingIOError), locked(folder.with_suffix(".lock"), wait=False):
                await self.in_thread(_remove, folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".lock").unlink(missing_ok=True)
