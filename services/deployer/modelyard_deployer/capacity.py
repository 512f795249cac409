"""Reserves and releases device memory in the ledger."""

import os
import time
from collections.abc import Callable

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.engines.engine import Engine
from modelyard.domain.engines.ledger import Ledger, Reservation
from modelyard.domain.engines.sizing import Fit, Hardware, Need, choices
from modelyard.runtimes.crash_output import gpu_unavailable
from modelyard.runtimes.runtime import Runtime
from modelyard.runtimes.spec import EngineSpec
from modelyard.settings import Settings
from modelyard_deployer import placement
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.protection import protected_engines


class Capacity:
    hardware: Hardware
    """Set by `detect_hardware`, or by `recall_hardware` while that fails."""

    def __init__(self, buckets: Buckets, runtime: Runtime, settings: Settings) -> None:
        self._buckets = buckets
        self._runtime = runtime
        self._settings = settings
        self._is_detected = False
        self.protected: set[str] = set()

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
        return placement.reason_to_wait(reservation, ledger, self.hardware, self.protected)

    async def reserve(
        self, engine: Engine, replicas: int, first: int | None, *, is_running: bool
    ) -> tuple[Reservation, Ledger]:
        """Join the queue, or find the existing reservation. It has `devices` if enough memory was free.

        A new engine waits until its `first` replicas all fit. One that has served before needs only one to serve again.
        """
        name = engine.engine_id
        old = await self.reservation(name)
        # The hardware or the engine may have changed since the stack last ran.
        valid = old if old and not old.awaits_scorer and placement.is_on(old, self.hardware) else None
        fresh = valid if valid and valid.devices and is_running else self._fresh(engine, replicas, first)

        def enter(ledger: Ledger) -> Ledger:
            held = ledger.find(name)
            if held and valid and (held.need, held.node) == (fresh.need, fresh.node):
                return ledger.with_(held.model_copy(update={"replicas": replicas if held.devices else fresh.replicas}))
            return ledger.with_(fresh)

        ledger = await self.admit(enter)
        return ledger.find(name) or fresh, ledger

    async def reservation(self, engine_id: str) -> Reservation | None:
        return (await self._buckets.ledger.get(SINGLE_ROW) or Ledger()).find(engine_id)

    async def placed(self, engine_id: str) -> int:
        entry = await self.reservation(engine_id)
        return entry.placed if entry else 0

    async def add_placeholder(self, name: str) -> None:
        """So that the reconciler sees an engine, or a submission that has none yet. An existing entry is kept."""
        await self.admit(lambda ledger: ledger if ledger.find(name) else ledger.with_(placeholder(name)))

    def spec(self, engine: Engine, reservation: Reservation) -> EngineSpec:
        [hardware] = choices(self.hardware, reservation.node)
        devices = {device.id: device for device in hardware.devices}
        replicas = [[devices[name] for name in one] for one in (reservation.devices or [])[: reservation.placed]]
        return EngineSpec.of(engine.engine_id, engine.setup, Fit(hardware, reservation.need), replicas)

    async def admit(self, first: Callable[[Ledger], Ledger] = lambda ledger: ledger) -> Ledger:
        def change(old: Ledger | None) -> Ledger:
            limit = self._settings.overtake_limit
            return placement.admit(first(old or Ledger()), self.hardware, time.time(), limit, self.protected)

        ledger = await self._buckets.ledger.change(SINGLE_ROW, change) or Ledger()
        # What is protected matters only while somebody waits.
        if any(entry.placed < entry.replicas for entry in ledger.reservations):
            before, self.protected = self.protected, await protected_engines(self._buckets, self._settings)
            if before != self.protected:
                ledger = await self._buckets.ledger.change(SINGLE_ROW, change) or Ledger()
        return ledger

    async def trim(self, engine_id: str) -> None:
        """Release the memory of replicas that are no longer wanted, once they have stopped."""

        def trim(ledger: Ledger) -> Ledger:
            entry = ledger.find(engine_id)
            if not (entry and entry.devices):
                return ledger
            return ledger.with_(entry.model_copy(update={"devices": entry.devices[: entry.replicas]}))

        await self.admit(trim)

    async def release(self, engine_id: str) -> None:
        await self.admit(lambda ledger: ledger.without(engine_id))

    async def release_unless_renewed(self, entry: Reservation) -> None:
        """A later attempt at an upload makes its entry under the same name."""
        await self.admit(lambda ledger: ledger.without(entry.engine_id) if entry in ledger.reservations else ledger)

    def _fresh(self, engine: Engine, replicas: int, first: int | None) -> Reservation:
        fit = engine.setup.fit(self.hardware)
        placement.require_possible(fit, first or 1)
        node = fit.hardware.name
        count = replicas if node else first or 1
        return Reservation(engine_id=engine.engine_id, need=fit.need, replicas=count, since=time.time(), node=node)


def placeholder(name: str) -> Reservation:
    return Reservation(engine_id=name, need=Need(0, 0, 0), replicas=0, since=time.time(), awaits_scorer=True)
