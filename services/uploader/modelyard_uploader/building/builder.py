"""Builds one artifact: its shards in parallel in child processes, and then its small files and its manifest."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from modelyard.domain.engines.sizing import format_bytes
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.errors import ModelyardError, TransientError
from modelyard.system.metrics import BYTES
from modelyard.workers.stage import Job
from modelyard_uploader.building.shard_task import FinishedShard, Method, ShardTask
from modelyard_uploader.building.uploads import Uploads
from modelyard_uploader.findings import Contents, Description
from modelyard_uploader.planning import layout as layouts
from modelyard_uploader.planning.layout import ShardLayout
from modelyard_uploader.planning.schemes import Scheme
from modelyard_uploader.reservations import idle_gpus
from modelyard_uploader.resources import Resources
from modelyard_uploader.sources.files import File
from modelyard_uploader.subprocesses import tasks
from modelyard_uploader.subprocesses.fork_client import Child

ShardWork = Callable[[Child, ShardLayout], Awaitable[FinishedShard | None]]
"""It gives the shard if it has uploaded one."""


@dataclass
class Build:
    resources: Resources
    job: Job
    ref: ArtifactRef
    scheme: Scheme | None
    description: Description
    contents: Contents
    adapter: File | None
    _finished: dict[str, FinishedShard] = field(default_factory=dict)
    _done: int = 0

    def __post_init__(self) -> None:
        self._uploads = Uploads(self.resources.store, self.ref)
        sources = [shard.file for shard in self.contents.shards if shard.file != self.adapter]
        self._total = sum(file.size for file in sources) + (self.adapter.size if self.adapter else 0)

    async def run(self) -> None:
        started = time.monotonic()
        shards = await self.resources.in_thread(layouts.lay_out, self.contents.shards, self.scheme)
        self._finished = self._kept(await self.resources.in_store(self._uploads.resume, shards), shards)
        if self._finished:
            self.job.log.info(f"{len(self._finished)} of {len(shards)} shards are stored from an earlier attempt")
        kept = [shard.shard.file for shard in shards if shard.name in self._finished]
        self._advance(sum(file.size for file in kept if file != self.adapter))
        try:
            if missing := [shard for shard in shards if shard.name not in self._finished]:
                await self._store_shards(missing)
        finally:
            # What cannot be aborted now, the reaper aborts later.
            with suppress(ModelyardError):
                await self.resources.in_store(self._uploads.abort)
        await self._seal(shards)
        stored, seconds = sum(shard.size for shard in shards), time.monotonic() - started
        self.job.log.info(
            f"Stored {format_bytes(stored)} of weights, made from {format_bytes(self._total)}, in {seconds:.1f} s"
        )

    def _kept(self, finished: dict[str, FinishedShard], shards: list[ShardLayout]) -> dict[str, FinishedShard]:
        """Which of an earlier attempt's shards need not be made again."""
        return finished

    async def _store_shards(self, shards: list[ShardLayout]) -> None:
        children = min(self.resources.shards, len(shards))
        async with self.resources.scratch() as scratch:
            adapter = await self._fetch_adapter(scratch)
            async with idle_gpus(self.resources, self.job, children) if self.scheme else nullcontext(()) as gpus:
                await self._in_children(shards, partial(self._convert, gpus, scratch, adapter))

    async def _fetch_adapter(self, scratch: Path) -> Path | None:
        if self.adapter is None:
            return None
        async with self.resources.fork_server.child(self._advance) as child:
            await child.call(tasks.fetch_adapter, self.adapter, scratch / "adapter")
        return scratch / "adapter"

    async def _in_children(self, shards: list[ShardLayout], work: ShardWork) -> None:
        # Start with the largest shards, so that no large one runs alone at the end.
        waiting = deque(sorted(shards, key=lambda shard: -shard.shard.file.size))
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(self.resources.shards, len(waiting))):
                    group.create_task(self._in_one_child(waiting, work))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _in_one_child(self, waiting: deque[ShardLayout], work: ShardWork) -> None:
        """One child converts many shards, so that it sets up its connections and libraries only once."""
        child: Child | None = None
        async with AsyncExitStack() as stack:
            while waiting:
                shard = waiting.popleft()
                # Take a slot for each shard, so that a small model does not wait for the whole of a large one.
                async with self.resources.shard_slots:
                    child = child or await stack.enter_async_context(self.resources.fork_server.child(self._advance))
                    finished = await work(child, shard)
                if finished:
                    await self.resources.in_store(self._uploads.complete, finished)
                    BYTES.labels("stored").inc(shard.size)
                    self._finished[shard.name] = finished
                    self._advance(0)

    async def _convert(
        self, gpus: tuple[str, ...], scratch: Path, adapter: Path | None, child: Child, shard: ShardLayout
    ) -> FinishedShard:
        destination = await self.resources.in_store(self._uploads.begin, shard.name)
        file, kept = shard.shard.file, destination.progress.source.position if destination.progress else 0
        if kept:
            self.job.log.info(f"Resuming {file.name} at {format_bytes(kept)} of {format_bytes(file.size)}")
        method = self._method(shard, gpus)
        task = ShardTask(shard, self.scheme, method, destination, scratch, adapter, file == self.adapter)
        try:
            finished = await child.call(tasks.convert_shard, task)
        except TransientError as error:
            # The damage may be in what is stored already.
            if error.code in ("download_corrupt", "folder_changed"):
                await self.resources.in_store(self._uploads.discard, shard.name)
            raise
        BYTES.labels("read").inc(file.size - kept)
        return finished

    def _method(self, shard: ShardLayout, gpus: tuple[str, ...] = ()) -> Method:
        return self.resources.method(shard.shard.file.size / self._total, gpus)

    async def _seal(self, shards: list[ShardLayout]) -> None:
        finished = list(self._finished.values())
        quantized = sum(
            await asyncio.gather(*(self.resources.in_store(self._uploads.verify, s, self.scheme) for s in shards))
        )
        if self.scheme:
            expected = sum(kind.count for kind in self.description.matrices)
            if quantized != expected:
                raise RuntimeError(f"{quantized} matrices are stored quantized, but the model has {expected}")
            devices = ", ".join(sorted({shard.device for shard in finished}))
            self.job.log.info(f"Quantized {quantized} matrices to {self.scheme.name} on {devices}")
        untie = self._has_own_head(self._finished)
        if untie:
            self.job.log.info("The head differs from the embeddings, so tie_word_embeddings is stored as false")
        documents = await self.resources.in_thread(
            layouts.documents, self.description, self.contents, shards, self.scheme, untie=untie
        )
        await self.resources.in_store(self._uploads.seal, [shard.file for shard in finished], documents)

    @staticmethod
    def _has_own_head(finished: dict[str, FinishedShard]) -> bool:
        return len({digest for shard in finished.values() for digest in shard.tied_digests}) > 1

    def _advance(self, count: int) -> None:
        self._done += count
        self.job.report("uploading", self._detail(), self._done, self._total)

    def _detail(self) -> str:
        what = f"quantizing to {self.scheme.name}" if self.scheme else "copying"
        return f"{what}, {len(self._finished)} of {len(self.contents.shards)} shards stored"
