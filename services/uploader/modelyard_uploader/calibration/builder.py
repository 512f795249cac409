"""Builds a calibrated artifact: the model goes to the scratch folder unquantized, is calibrated, and is uploaded."""

import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from modelyard.broker.rpc.inspect import CalibrationCost
from modelyard.domain.durations import roughly
from modelyard.system.metrics import BYTES
from modelyard_uploader.building.builder import Build
from modelyard_uploader.building.shard_task import FinishedShard, ShardTask
from modelyard_uploader.calibration.preparation import Prepared
from modelyard_uploader.calibration.room import cost_of, threads
from modelyard_uploader.calibration.task import CalibrationTask
from modelyard_uploader.machine import Site
from modelyard_uploader.planning import layout as layouts
from modelyard_uploader.planning.calibration import TUNINGS, layers_of
from modelyard_uploader.planning.layout import ShardLayout
from modelyard_uploader.reservations import device_with
from modelyard_uploader.subprocesses import tasks
from modelyard_uploader.subprocesses.fork_client import Child


@dataclass(kw_only=True)
class CalibratedBuild(Build):
    prepared: Prepared
    _staged: dict[str, FinishedShard] = field(default_factory=dict)
    _doing: str = "downloading the model to calibrate it"

    def _kept(self, finished: dict[str, FinishedShard], shards: list[ShardLayout]) -> dict[str, FinishedShard]:
        """Each layer makes up for the errors of those before it, so shards of two runs must not be mixed."""
        return finished if len(finished) == len(shards) else {}

    async def _store_shards(self, shards: list[ShardLayout]) -> None:
        assert self.scheme is not None
        site = await self.resources.site()
        cost = await cost_of(self.resources, site, self.scheme.name, self.contents, self.prepared)
        async with self.resources.scratch() as scratch:
            (folder := scratch / "model").mkdir()
            await self._stage(shards, scratch, folder)
            await self._calibrate(shards, folder, site, cost)
            self._doing = "storing the calibrated model"
            self._advance(0)
            await self._in_children(shards, partial(self._upload, folder))

    async def _stage(self, shards: list[ShardLayout], scratch: Path, folder: Path) -> None:
        """This merges an adapter and checks the weights, exactly as for any other scheme."""
        adapter = await self._fetch_adapter(scratch)
        plain = await self.resources.in_thread(lambda: [layouts.unquantized(shard) for shard in shards])

        async def stage(child: Child, shard: ShardLayout) -> None:
            method, is_adapter = self._method(shard), shard.shard.file == self.adapter
            task = ShardTask(shard, None, method, folder / shard.name, scratch, adapter, is_adapter)
            self._staged[shard.name] = await child.call(tasks.convert_shard, task)
            BYTES.labels("read").inc(shard.shard.file.size)

        def write_documents() -> None:
            untie = self._has_own_head(self._staged)
            for name, body in layouts.documents(self.description, self.contents, plain, None, untie=untie).items():
                (folder / name).write_bytes(body)

        await self._in_children(plain, stage)
        await self.resources.in_store(write_documents)

    async def _calibrate(self, shards: list[ShardLayout], folder: Path, site: Site, cost: CalibrationCost) -> None:
        assert self.scheme is not None
        job, name, summary = self.job, self.scheme.name, self.prepared.summary
        layers = await self.resources.in_thread(layers_of, self.contents.shards)
        total = sum(matrix.size for layer in layers for matrix in layer)
        done: list[int] = []

        def advance(count: int) -> None:
            done.extend([count] if count else [])
            detail = f"calibrating for {name}, {len(done)} of {len(layers)} layers done"
            if 0 < sum(done) < total:
                detail += f", {roughly((time.monotonic() - started) * (total - sum(done)) / sum(done))} left"
            job.report("uploading", detail, sum(done), total)

        async with device_with(self.resources, job, site, cost.gpu_bytes or cost.memory_bytes) as device:
            job.log.info(
                f"Calibrating on {summary.conversations:,} conversations ({summary.tokens:,} tokens), "
                f"which should take {roughly(cost.seconds)}"
            )
            started = time.monotonic()
            advance(0)
            task = CalibrationTask(
                folder, shards, self.scheme, TUNINGS[name], self.prepared.rows, summary.seed, device, threads()
            )
            async with self.resources.fork_server.child(advance) as child:
                outcome = await child.call(tasks.calibrate, task)
        job.log.info(f"Calibrated {len(done)} layers in {time.monotonic() - started:.0f} s")
        if outcome.rounded:
            job.log.warning(f"Calibration did not reach {outcome.rounded} matrices, so they are only rounded")
        self._staged = {key: one.model_copy(update={"device": outcome.device}) for key, one in self._staged.items()}

    async def _upload(self, folder: Path, child: Child, shard: ShardLayout) -> FinishedShard:
        destination = await self.resources.in_store(self._uploads.begin, shard.name)
        staged, connections = self._staged[shard.name], self._method(shard).connections
        return await child.call(tasks.store_calibrated, folder, shard, destination, staged, connections)

    def _detail(self) -> str:
        return self._doing
