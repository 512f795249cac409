"""The deployer's periodic look at what should run and what does. The work itself goes through the worker loop."""

from typing import Literal

from modelyard.broker.connection import Broker
from modelyard.broker.rows import Endpoints
from modelyard.domain.record import Progress
from modelyard.domain.state import StageName, State
from modelyard.runtimes.ledger import Ledger, Reservation
from modelyard.runtimes.runtime import Replica, Runtime
from modelyard_deployer.admission import reason_to_wait
from modelyard_deployer.capacity import Capacity

Step = Literal["deploy", "restore", "wait", "leave_queue"]


def next_step(state: State, reservation: Reservation, replicas: list[Replica], endpoints: list[str]) -> Step | None:
    if not state.live:
        # What runs is the reaper's to remove, after the grace period.
        return "leave_queue" if reservation.devices is None else None
    if reservation.devices is None:
        return "wait"
    if state.due == "deploy":
        return "deploy"
    return None if [replica.url for replica in replicas] == endpoints else "restore"


class Reconciler:
    def __init__(self, broker: Broker, runtime: Runtime, capacity: Capacity) -> None:
        self._broker = broker
        self._runtime = runtime
        self._capacity = capacity

    async def run(self) -> None:
        ledger = await self._capacity.admit()
        for reservation in ledger.reservations:
            await self._reconcile(reservation, ledger)

    async def _reconcile(self, reservation: Reservation, ledger: Ledger) -> None:
        submission_id = reservation.submission_id
        state = await self._broker.events.state(submission_id)
        endpoints = await self._broker.endpoints.get(submission_id)
        replicas = await self._runtime.observe(submission_id, reservation.replicas)
        published = endpoints.urls if endpoints else []
        if dead := set(published) - {replica.url for replica in replicas}:
            await self._broker.endpoints.change(
                submission_id, lambda old: old and Endpoints(urls=[url for url in old.urls if url not in dead])
            )
        match next_step(state, reservation, replicas, published):
            case "leave_queue":
                await self._capacity.release(submission_id)
            case "wait":
                reason = reason_to_wait(reservation, ledger, self._capacity.hardware)
                stage: StageName = "deploy" if state.due == "deploy" else "restore"
                waiting = Progress(worker_stage=stage, activity="waiting", detail=reason)
                if await self._broker.journal.progress(submission_id) != waiting:
                    self._broker.journal.report(submission_id, waiting)
            case "deploy" | "restore" as due if not await self._broker.claims.is_held(due, submission_id):
                await self._broker.events.wake(due, submission_id)
