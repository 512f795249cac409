"""The figures of the whole installation, for Prometheus."""

from typing import get_args

from prometheus_client import Gauge

from modelyard.domain.submissions.record import EngineState
from modelyard_gateway.admin.overview import overview_of
from modelyard_gateway.context import Context

_BACKLOG = Gauge("modelyard_backlog", "Submissions whose stage is due and has no worker on it.", ["stage"])
_RUNNING = Gauge("modelyard_running_jobs", "Submissions that a worker is on.", ["stage"])
_OLDEST = Gauge("modelyard_oldest_waiting_seconds", "How long the first of the backlog has been due.", ["stage"])
_LONGEST = Gauge("modelyard_oldest_due_seconds", "The same, with running jobs counted.", ["stage"])
_WORKERS = Gauge("modelyard_ready_workers", "Processes that take work.", ["service"])
_ENGINES = Gauge("modelyard_engines", "Engines, of which each may serve several submissions.", ["state"])
_ENGINE_USERS = Gauge("modelyard_engine_users", "Submissions, by the state of their engine.", ["state"])
_WITHOUT_ROOM = Gauge("modelyard_waiting_for_room", "Engines in one machine's queue for memory.")
_ALERTS = Gauge("modelyard_engine_alerts", "Deployed submissions with an alert.", ["code"])
_GPUS = Gauge("modelyard_gpus_in_use", "GPUs that are reserved, in whole or in part.")
_MEMORY = Gauge("modelyard_engine_memory_bytes", "One machine's memory for engines.", ["state"])
_STORED = Gauge("modelyard_artifact_bytes", "In the store, as of the last sweep.", ["state"])
_BATTLES = Gauge("modelyard_battles", "Results in the log of battles.")
_UNCOUNTED = Gauge("modelyard_uncounted_battles", "Results that the ratings do not include yet.")


async def refresh(context: Context) -> None:
    found = await overview_of(context)
    for queue in (queue for queues in found.queues.values() for queue in queues):
        _BACKLOG.labels(queue.stage).set(queue.waiting)
        _RUNNING.labels(queue.stage).set(queue.running)
        _OLDEST.labels(queue.stage).set(queue.oldest.seconds if queue.oldest else 0)
        _LONGEST.labels(queue.stage).set(queue.longest_due)
    for service, workers in found.workers.items():
        _WORKERS.labels(service).set(sum(worker.problem is None for worker in workers))
    _ALERTS.clear()
    for alert in found.alerts.values():
        _ALERTS.labels(alert.code).inc()
    for state in get_args(EngineState):
        engines = [engine for engine in found.engines if engine.state == state]
        _ENGINES.labels(state).set(len(engines))
        _ENGINE_USERS.labels(state).set(sum(len(engine.users) for engine in engines))
    _WITHOUT_ROOM.set(len(found.without_room))
    _GPUS.set(found.gpus)
    _MEMORY.labels("reserved").set(sum(device.reserved for device in found.devices))
    _MEMORY.labels("free").set(sum(device.memory - device.reserved for device in found.devices))
    if found.storage:
        _STORED.labels("used").set(found.storage.bytes - found.storage.unused_bytes)
        _STORED.labels("unused").set(found.storage.unused_bytes)
    _UNCOUNTED.set(found.uncounted.number)
    _BATTLES.set((await context.broker.battles.extent()).messages)
