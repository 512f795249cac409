"""Reserves and releases device memory in the ledger."""

import os
import time
from collections.abc import Callable, Iterable

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.engines.engine import Setup
from modelyard.domain.engines.ledger import Ledger, Reservation
from modelyard.domain.engines.sizing import Fit, Hardware, Need, choices, fit_of
from modelyard.domain.submissions.events import Deployed, Submitted, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.runtimes.crash_output import gpu_unavailable
from modelyard.runtimes.runtime import Crash, Runtime
from modelyard.runtimes.spec import EngineSpec
from modelyard.settings import Settings
from modelyard_deployer import placement
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.protection import protected_models

_CRASH_WINDOW = 3600


class Capacity:
    hardware: Hardware
    """Set by `detect_hardware`, or by `recall_hardware` while that fails."""

    def __init__(self, buckets: Buckets, runtime: Runtime, settings: Settings) -> None:
        self._buckets = buckets
        self._runtime = runtime
        self._settings = settings
        self._is_detected = False
        self._protected: set[str] = set()

    async def detect_hardware(self) -> None:
        """Uploaders read the result, to refuse models that could never run."""
        self._is_detected = False
        found, before = await self._runtime.hardware(), await self._buckets.hardware.get(SINGLE_ROW)
        # Without this, a broken driver would refuse large models, and move small ones to the CPU.
        has_lost_gpus = before and before.has_gpus and not (found.has_gpus or before.nodes or found.nodes)
        if has_lost_gpus and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            raise gpu_unavailable("This machine had GPUs, and now none is found.")
        self.hardware, self._is_detected = found, True
        await self._buckets.hardware.change(SINGLE_ROW, lambda _: found)

    async def require_hardware(self) -> None:
        if not self._is_detected:
            await self.detect_hardware()

    async def recall_hardware(self) -> bool:
        """False if no deployer has ever detected any, so that no engine can exist."""
        if not hasattr(self, "hardware") and (stored := await self._buckets.hardware.get(SINGLE_ROW)):
            self.hardware = getattr(self, "hardware", stored)
        return hasattr(self, "hardware")

    def reason_to_wait(self, reservation: Reservation, ledger: Ledger) -> str:
        return placement.reason_to_wait(reservation, ledger, self.hardware, self._protected)

    async def reserve(self, state: State, replicas: int, *, is_running: bool) -> tuple[Reservation, Ledger]:
        """Join the queue, or find the existing reservation. It has `devices` if enough memory was free."""
        name = state.submission_id
        old = (await self._buckets.ledger.get(SINGLE_ROW) or Ledger()).find(name)
        # The hardware or the engine may have changed since the stack last ran.
        valid = old if old and not old.awaits_scorer and placement.is_on(old, self.hardware) else None
        fresh = valid if valid and valid.devices and is_running else self._fresh(state, replicas)

        def enter(ledger: Ledger) -> Ledger:
            held = ledger.find(name)
            if held and valid and (held.need, held.node) == (fresh.need, fresh.node):
                return ledger.with_(held.model_copy(update={"replicas": replicas if held.devices else fresh.replicas}))
            return ledger.with_(fresh)

        ledger = await self.admit(enter)
        return ledger.find(name) or fresh, ledger

    async def placed(self, submission_id: str) -> int:
        entry = (await self._buckets.ledger.get(SINGLE_ROW) or Ledger()).find(submission_id)
        return entry.placed if entry else 0

    async def add_placeholder(self, submission_id: str) -> None:
        """Add an entry with no memory, so that the reconciler sees the submission. An existing entry is kept."""
        entry = Reservation(
            engine_id=submission_id, need=Need(0, 0, 0), replicas=0, since=time.time(), awaits_scorer=True
        )
        await self.admit(lambda ledger: ledger if ledger.find(submission_id) else ledger.with_(entry))

    def spec(self, state: State, reservation: Reservation) -> EngineSpec:
        [hardware] = choices(self.hardware, reservation.node)
        devices = {device.id: device for device in hardware.devices}
        replicas = [[devices[name] for name in one] for one in (reservation.devices or [])[: reservation.placed]]
        fit = Fit(hardware, reservation.need)
        spec = EngineSpec.of(
            state.submission_id, Setup.exactly(state.require(Submitted), state.require(Uploaded)), fit, replicas
        )
        return spec.model_copy(update={"is_restart": state.has_engine})

    async def admit(self, first: Callable[[Ledger], Ledger] = lambda ledger: ledger) -> Ledger:
        def change(old: Ledger | None) -> Ledger:
            limit = self._settings.overtake_limit
            return placement.admit(first(old or Ledger()), self.hardware, time.time(), limit, self._protected)

        ledger = await self._buckets.ledger.change(SINGLE_ROW, change) or Ledger()
        # What is protected matters only while somebody waits.
        if any(entry.placed < entry.replicas for entry in ledger.reservations):
            before, self._protected = self._protected, await protected_models(self._buckets, self._settings)
            if before != self._protected:
                ledger = await self._buckets.ledger.change(SINGLE_ROW, change) or Ledger()
        return ledger

    async def count_crashes(self, submission_id: str, crashes: Iterable[Crash]) -> int:
        """The number of crashes in the last hour. A crash that is seen several times counts once."""
        since, seen = time.time() - _CRASH_WINDOW, {crash.at for crash in crashes}

        def recent(entry: Reservation) -> dict[str, object]:
            return {"crashes": sorted(moment for moment in {*entry.crashes, *seen} if moment > since)}

        entry = await self._update(submission_id, recent)
        return len(entry.crashes) if entry else len(seen)

    async def trim(self, submission_id: str) -> None:
        """Release the memory of replicas that are no longer wanted, once they have stopped."""
        await self._update(submission_id, lambda entry: {"devices": entry.devices and entry.devices[: entry.replicas]})

    async def release(self, submission_id: str) -> None:
        await self.admit(lambda ledger: ledger.without(submission_id))

    def _fresh(self, state: State, replicas: int) -> Reservation:
        uploaded, wanted = state.require(Uploaded), state.require(Submitted).hardware
        hardware, need = fit_of(uploaded.size, uploaded.generation_params, uploaded.quantization, self.hardware, wanted)
        if state.get(Deployed):
            # One replica is enough to serve again. The others start when memory is free.
            replicas = replicas if hardware.name else 1
        elif not hardware.name and not placement.could_ever_fit(need, replicas, hardware):
            raise placement.too_many_replicas(need, replicas)
        return Reservation(
            engine_id=state.submission_id, need=need, replicas=replicas, since=time.time(), node=hardware.name
        )

    async def _update(
        self, submission_id: str, fields: Callable[[Reservation], dict[str, object]]
    ) -> Reservation | None:
        def update(ledger: Ledger) -> Ledger:
            entry = ledger.find(submission_id)
            return ledger.with_(entry.model_copy(update=fields(entry))) if entry else ledger

        return (await self.admit(update)).find(submission_id)
