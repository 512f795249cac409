"""Builds the artifact of an adapter that is stored alone."""

from contextlib import suppress

from modelyard.domain.engines.sizing import format_bytes
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.errors import ModelyardError
from modelyard.system.metrics import BYTES
from modelyard.workers.stage import Job
from modelyard_uploader.building.shard_task import AdapterTask
from modelyard_uploader.building.uploads import Uploads
from modelyard_uploader.planning.attachment import AdapterLayout
from modelyard_uploader.resources import Resources
from modelyard_uploader.sources.selection import ADAPTER_CONFIG
from modelyard_uploader.subprocesses import tasks


async def build_adapter(resources: Resources, job: Job, layout: AdapterLayout, ref: ArtifactRef) -> None:
    uploads, file = Uploads(resources.store, ref), layout.file
    job.report("uploading", "storing the adapter")
    finished = (await resources.in_store(uploads.resume, [file])).get(file.name)
    try:
        if finished is None:
            async with resources.scratch() as scratch, resources.shard_slots:
                task = AdapterTask(layout, await resources.in_store(uploads.begin, file.name), scratch)
                finished = await resources.fork_server.run(tasks.convert_adapter, task)
            await resources.in_store(uploads.complete, finished)
            BYTES.labels("read").inc(layout.source.size)
            BYTES.labels("stored").inc(file.size)
    finally:
        # What cannot be aborted now, the reaper aborts later.
        with suppress(ModelyardError):
            await resources.in_store(uploads.abort)
    await resources.in_store(uploads.verify, file, None)
    await resources.in_store(uploads.seal, [finished.file], {ADAPTER_CONFIG: layout.config})
    job.log.info(f"Stored the adapter alone: {format_bytes(file.size)}, of rank {layout.rank}")
