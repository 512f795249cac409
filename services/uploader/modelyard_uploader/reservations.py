"""Reserves memory for quantizing in the deployer's ledger, so that no engine starts on memory that is in use."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.connection import BrokerError
from modelyard.domain.engines.ledger import UPLOAD_VERSION, Ledger, Reservation, free_memory, upload_entry
from modelyard.domain.engines.sizing import GIB, Need, format_bytes
from modelyard.workers.stage import Job
from modelyard_uploader.machine import Site
from modelyard_uploader.resources import Resources
from modelyard_uploader.upgrades import UpgradeUnfinished, require_version

# For each child that streams a shard: its CUDA context and a few megabytes of rows.
_STREAMING_MEMORY = GIB
_LOOK_AGAIN = 0.25


@asynccontextmanager
async def idle_gpus(resources: Resources, job: Job, children: int) -> AsyncIterator[tuple[str, ...]]:
    """The GPUs that a scheme without calibration may use. It never waits for one, because a CPU is fast enough."""
    site = await resources.site()
    if not (site.has_gpus and site.shared):
        yield tuple(device.id for device in site.devices if device.is_gpu)
    elif await _may_reserve(resources):
        async with _entry(resources, job, site, children * _STREAMING_MEMORY, may_wait=False) as entry:
            yield tuple(entry.devices[0]) if entry and entry.devices else ()
    else:
        yield ()


@asynccontextmanager
async def device_with(resources: Resources, job: Job, site: Site, memory: int) -> AsyncIterator[str]:
    """Waits in the engines' queue for a device with that much memory. The deployer says what it is waiting for."""
    if site.shared is None:
        yield max(site.devices, key=lambda device: device.memory).id
        return
    await require_version(resources, UPLOAD_VERSION, "Memory cannot be reserved for calibrating")
    while True:
        async with _entry(resources, job, site, memory, may_wait=True) as entry:
            if entry and not entry.devices:
                job.log.info(f"Waiting for {format_bytes(memory)} of memory to calibrate in")
                job.report("waiting", f"Waiting for {format_bytes(memory)} of memory to calibrate in.")
            while entry and not entry.devices:
                await asyncio.sleep(_LOOK_AGAIN)
                with suppress(BrokerError):
                    entry = (await resources.buckets.ledger.get(SINGLE_ROW) or Ledger()).find(entry.engine_id)
            # An entry is gone if the deployer took this uploader for dead.
            if entry and entry.devices:
                yield entry.devices[0][0]
                return


async def _may_reserve(resources: Resources) -> bool:
    with suppress(UpgradeUnfinished):
        await require_version(resources, UPLOAD_VERSION, "")
        return True
    return False


@asynccontextmanager
async def _entry(
    resources: Resources, job: Job, site: Site, memory: int, *, may_wait: bool
) -> AsyncIterator[Reservation | None]:
    name = upload_entry(job.submission_id)
    entry = Reservation(engine_id=name, need=Need(1, memory, 0), replicas=1, since=time.time())

    def enter(ledger: Ledger) -> Ledger:
        # An earlier attempt may have died with its entry.
        ledger = ledger.without(name)
        if device := room_now(ledger, site, memory, needs_idle=not may_wait):
            return ledger.with_(entry.model_copy(update={"devices": [[device]]}))
        return ledger.with_(entry) if may_wait else ledger

    def leave(ledger: Ledger) -> Ledger:
        held = ledger.find(name)
        return ledger.without(name) if held and held.since == entry.since else ledger

    try:
        yield (await _change(resources, enter)).find(name)
    finally:
        # What cannot be released now, the deployer releases once the job's claim has ended.
        with suppress(BrokerError):
            await _change(resources, leave)


def room_now(ledger: Ledger, site: Site, memory: int, *, needs_idle: bool) -> str | None:
    """The emptiest device with room. None while anyone waits, because only the deployer decides who may overtake."""
    assert site.shared is not None
    if any(entry.placed < entry.replicas for entry in ledger.reservations):
        return None
    serving = {device for entry in ledger.of_engines for replica in entry.devices or [] for device in replica}
    free = free_memory(ledger, site.shared)
    roomy = [one.id for one in site.devices if free[one.id] >= memory and not (needs_idle and one.id in serving)]
    return max(roomy, key=free.__getitem__, default=None)


async def _change(resources: Resources, change: Callable[[Ledger], Ledger]) -> Ledger:
    return await resources.buckets.ledger.change(SINGLE_ROW, lambda old: change(old or Ledger())) or Ledger()
