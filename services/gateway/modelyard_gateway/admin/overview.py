"""The health of the installation: workers, queues, reserved memory and storage."""

import time
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.buckets.rows import Presence, Storage
from modelyard.domain.engines.ledger import Ledger
from modelyard.domain.engines.sizing import Hardware
from modelyard.domain.keys import ROOT
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.state import SERVICE_OF, SERVICES
from modelyard_gateway.context import Context
from modelyard_gateway.engines.listing import EngineSummary, engines_for


class Waiter(NamedTuple):
    submission_id: str
    """Or the id of an evaluation."""
    seconds: float


class Queue(NamedTuple):
    stage: str
    running: int
    waiting: int
    oldest: Waiter | None
    longest_due: float
    """Seconds, of running jobs too."""


class UncountedBattles(NamedTuple):
    number: int
    since: datetime | None


class DeviceUse(NamedTuple):
    name: str
    is_gpu: bool
    reserved: int
    memory: int
    holders: list[str]
    """The ids of engines."""
    uploads: list[str]
    """The submissions that are being quantized on it."""


@dataclass(frozen=True)
class Overview:
    workers: dict[str, list[Presence]]
    queues: dict[str, list[Queue]]
    """Both by service."""
    uncounted: UncountedBattles
    devices: list[DeviceUse]
    """Of one machine."""
    replicas_by_node: dict[str, int]
    """On a cluster, by kind of node."""
    gpus: int
    engines: list[EngineSummary]
    without_room: list[str]
    """The ids of engines."""
    alerts: dict[str, Problem]
    storage: Storage | None


async def overview_of(context: Context) -> Overview:
    buckets = context.buckets
    workers = list((await buckets.workers.items()).values())
    ledger, hardware = await buckets.ledger.get(SINGLE_ROW) or Ledger(), await buckets.hardware.get(SINGLE_ROW)
    devices = _devices(ledger, hardware) if hardware and not hardware.nodes else []
    with_gpus = {node.name for node in hardware.nodes if node.has_gpus} if hardware else set()
    replicas: Counter[str] = Counter()
    for entry in (entry for entry in ledger.reservations if entry.node):
        replicas[str(entry.node)] += entry.placed
    in_pods = sum(entry.placed * entry.need.devices for entry in ledger.reservations if entry.node in with_gpus)
    queues = await _queues(context)
    held = {name: one.promotion_held for name, one in (await buckets.overrides.items()).items() if one.promotion_held}
    return Overview(
        workers={service: [one for one in workers if one.service == service] for service in SERVICES},
        queues={service: [one for one in queues if SERVICE_OF[one.stage] == service] for service in SERVICES},
        uncounted=await _uncounted(context),
        devices=devices,
        replicas_by_node=dict(replicas),
        gpus=in_pods + sum(device.is_gpu and device.reserved > 0 for device in devices),
        engines=await engines_for(context, ROOT),
        without_room=[one.engine_id for one in ledger.of_engines if one.devices is None and not one.awaits_scorer],
        alerts=held | {name: one.alert for name, one in (await buckets.conditions.items()).items() if one.alert},
        storage=await buckets.storage.get(SINGLE_ROW),
    )


async def _queues(context: Context) -> list[Queue]:
    """From the log, not the consumers: a submission that waits for memory has no message left."""
    await context.projection.catch_up()
    held = {job for job, claim in (await context.buckets.claims.all()).items() if claim.is_held}
    due, now = list(context.projection.due()), time.time()
    due += [
        (one.evaluation_id, "evaluate", one.created.timestamp()) for one in await context.buckets.evaluations.queued()
    ]
    due += [
        (one.submission_id, "fidelity", one.created.timestamp()) for one in await context.buckets.measurements.queued()
    ]
    queues = []
    for stage in ("upload", "deploy", "check", "profile", "score", "reap", "evaluate", "fidelity"):
        jobs = [Waiter(name, max(now - since, 0)) for name, of, since in due if of == stage]
        waiting = [job for job in jobs if (stage, job.submission_id) not in held]
        longest = jobs[0].seconds if jobs else 0
        queues.append(Queue(stage, len(jobs) - len(waiting), len(waiting), next(iter(waiting), None), longest))
    return queues


async def _uncounted(context: Context) -> UncountedBattles:
    """Those that the published ratings do not include yet."""
    position, battles = await context.buckets.ratings.position(), context.broker.battles
    log = await battles.extent()
    # Ratings from beyond the log's end are of another log.
    first = max(position + 1 if position <= log.last_seq else 1, log.first_seq)
    number = min(log.last_seq - first + 1, log.messages)
    oldest = await battles.read(range(first, first + 1)) if number else []
    return UncountedBattles(number, datetime.fromisoformat(oldest[0].stored_at) if oldest else None)


def _devices(ledger: Ledger, hardware: Hardware) -> list[DeviceUse]:
    found = []
    for device in hardware.devices:
        shares = [entry for entry in ledger.reservations for replica in entry.devices or [] if device.id in replica]
        holders = list(dict.fromkeys(entry.engine_id for entry in shares if not entry.upload_of))
        uploads = [entry.upload_of for entry in shares if entry.upload_of]
        reserved = sum(one.need.memory for one in shares)
        found.append(DeviceUse(device.name, device.is_gpu, reserved, device.memory, holders, uploads))
    return found
