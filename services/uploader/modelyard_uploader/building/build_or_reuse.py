"""Builds an artifact or reuses it. If several submissions want the same one, one builds it and the others wait."""

import asyncio
from collections.abc import Awaitable, Callable

from modelyard.domain.submissions.events import ArtifactRef
from modelyard.workers.stage import Job
from modelyard_uploader.building import uploads
from modelyard_uploader.resources import Resources

_LOOK_AGAIN = 0.1


async def obtain(
    resources: Resources, job: Job, address: str, build: Callable[[ArtifactRef], Awaitable[None]]
) -> tuple[ArtifactRef, bool]:
    """The ready artifact, and whether it was there without this submission building it."""
    registry, waiting_for = resources.buckets.artifacts, None
    while True:
        # Join first: from then on, the reaper does not delete this generation.
        entry = await registry.join(address, job.submission_id)
        ref = ArtifactRef(address=address, generation=entry.generation)
        building, ours = entry.state == "building", entry.builder == job.submission_id
        if not building and await resources.in_store(uploads.is_whole, resources.store, ref):
            return ref, not ours
        if building and ours:
            break
        if building and entry.builder and await resources.buckets.claims.is_held("upload", entry.builder):
            if waiting_for != entry.builder:
                waiting_for = entry.builder
                job.log.info("Another submission is storing the same files; waiting to reuse them")
                job.report("uploading", "another submission is storing the same files")
            await asyncio.sleep(_LOOK_AGAIN)
        elif await registry.take_over(address, job.submission_id, entry):
            break
    # An earlier builder may have died after writing the manifest, but before updating the registry.
    if await resources.in_store(uploads.is_whole, resources.store, ref):
        await resources.in_store(uploads.drop_markers, resources.store, ref)
    else:
        await build(ref)
    await registry.mark_ready(ref)
    return ref, False
