"""The sweep: take the inventory, plan, and carry the plan out."""

import asyncio
from dataclasses import replace

import structlog

from modelyard.artifacts.store import OpenUpload
from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.buckets.rows import Storage
from modelyard.broker.connection import Broker
from modelyard.broker.projection.database import Projection
from modelyard.broker.protection import Protector
from modelyard.broker.rpc.sweep import Chore, SweepReport, SweepRequest
from modelyard.domain.submissions.events import ArtifactRef, TeardownRequested
from modelyard.errors import ModelyardError
from modelyard.runtimes.runtime import Runtime
from modelyard.settings import Settings
from modelyard_reaper.buckets import Buckets
from modelyard_reaper.inventory import take_inventory
from modelyard_reaper.plan import Inventory, Task, plan_sweep
from modelyard_reaper.removal import REAPER, Removal


class Sweep:
    def __init__(
        self,
        broker: Broker,
        buckets: Buckets,
        runtime: Runtime,
        removal: Removal,
        projection: Projection,
        settings: Settings,
    ) -> None:
        self._broker = broker
        self._buckets = buckets
        self._runtime = runtime
        self._removal = removal
        self._projection = projection
        self._protector = Protector(broker, projection, settings)
        self._settings = settings
        self._one_at_a_time = asyncio.Lock()
        self._said: set[str] = set()

    async def run(self, request: SweepRequest) -> SweepReport:
        chores: list[Chore] = []
        unknown: list[Chore] = []
        problems: list[str] = []
        async with self._one_at_a_time:
            found = await take_inventory(
                self._broker, self._buckets, self._runtime, self._removal, self._projection, problems
            )
            found = replace(found, operators_scorers=tuple(self._settings.operators_scorers))
            await self._note_storage(found)
            for task in plan_sweep(found, self._settings.deactivation_grace, self._settings.artifact_retention):
                chore = task.as_chore()
                if task.unknown and not request.remove_unknown:
                    unknown.append(chore)
                    continue
                try:
                    if not request.dry_run:
                        if not await self._carry_out(task, found):
                            continue
                        structlog.get_logger().info(f"Sweep: {chore.kind} {chore.target}, because {chore.reason}")
                    chores.append(chore)
                except ModelyardError as error:
                    problems.append(f"Could not {chore.kind} {chore.target}: {error.message}")
        return SweepReport(chores=chores, unknown=unknown, problems=problems)

    async def routine(self) -> None:
        report = await self.run(SweepRequest())
        remarks = {*report.problems, *(f"Not removing {chore.target}: {chore.reason}" for chore in report.unknown)}
        for remark in sorted(remarks - self._said):
            structlog.get_logger().warning(remark)
        self._said = remarks
        await self._projection.save_snapshot()

    async def _note_storage(self, found: Inventory) -> None:
        if (stored := found.stored) is not None:
            used = {address for address, entry in found.entries.items() if entry.users}
            unused = sum(size for ref, size in stored.items() if ref.address not in used)
            storage = Storage(artifacts=len(stored), bytes=sum(stored.values()), unused_bytes=unused)
            await self._buckets.storage.change(SINGLE_ROW, lambda _: storage)

    async def _carry_out(self, task: Task, found: Inventory) -> bool:
        """False if the task is out of date, because the model has since been protected."""
        match task.kind, task.target:
            case "clean_up", str(name):
                await self._removal.everything(found.states[name])
            case "request_teardown", str(name):
                return not await self._protector.end(name, TeardownRequested(by=REAPER, reason=task.reason))
            case "wake", str(name) if task.stage:
                await self._broker.events.wake(task.stage, name)
            case "drop_claim", str(name) if task.stage:
                await self._buckets.claims.forget(task.stage, name)
            case "drop_token", str(request_id):
                await self._buckets.tokens.delete(request_id)
            case "delete_artifact", ArtifactRef() as ref:
                await self._removal.artifact(ref, unknown=task.unknown)
            case "forget_artifact", ArtifactRef() as ref:
                await self._buckets.artifacts.forget(ref.address, found.entries[ref.address])
            case "evict", ArtifactRef() as ref:
                await self._runtime.evict(ref)
            case "abort_upload", OpenUpload() as upload:
                await asyncio.to_thread((await self._removal.store()).abort, upload)
        return True
