"""Reserving room in the ledger."""

import time
from collections.abc import Callable

from modelyard.broker.connection import ONLY, Broker
from modelyard.domain.events import Submitted, Uploaded
from modelyard.domain.sizing import Hardware, need_of
from modelyard.domain.state import State
from modelyard.runtimes.ledger import Ledger, Reservation
from modelyard.runtimes.runtime import Runtime
from modelyard.settings import Settings
from modelyard_deployer import admission

_CRASH_WINDOW = 3600


class Capacity:
    hardware: Hardware
    """Known once `survey` has passed, and the deployer takes no work before that."""

    def __init__(self, broker: Broker, runtime: Runtime, settings: Settings) -> None:
        self._broker = broker
        self._runtime = runtime
        self._overtake_limit = settings.overtake_limit

    async def survey(self) -> None:
        """Uploaders read the result, to refuse what could never run."""
        self.hardware = await self._runtime.hardware()
        await self._broker.hardware.change(ONLY, lambda _: self.hardware)

    async def reserve(self, state: State, *, is_running: bool) -> tuple[Reservation, Ledger]:
        """Join the queue, or find the place held already. It has `devices` if there was room."""
        uploaded, replicas = state.require(Uploaded), state.require(Submitted).replicas
        need = need_of(uploaded.size, uploaded.generation_params, self.hardware)
        if not admission.could_ever_fit(need, replicas, self.hardware):
            raise admission.too_many_replicas(need, replicas)
        fresh = Reservation(submission_id=state.submission_id, need=need, replicas=replicas, since=time.time())
        known = {device.id for device in self.hardware.devices}

        def enter(ledger: Ledger) -> Ledger:
            old = ledger.find(state.submission_id)
            # The hardware or the engine may have changed since the stack last ran.
            valid = old and all(known.issuperset(replica) for replica in old.devices or [])
            return ledger if old and valid and (is_running or old.need == need) else ledger.with_(fresh)

        ledger = await self.admit(enter)
        return ledger.find(state.submission_id) or fresh, ledger

    async def admit(self, first: Callable[[Ledger], Ledger] = lambda ledger: ledger) -> Ledger:
        def change(old: Ledger | None) -> Ledger:
            return admission.admit(first(old or Ledger()), self.hardware, time.time(), self._overtake_limit)

        return await self._broker.ledger.change(ONLY, change) or Ledger()

    async def count_crash(self, submission_id: str) -> int:
        """Crashes within the last hour, this one included."""

        def count(ledger: Ledger) -> Ledger:
            entry, now = ledger.find(submission_id), time.time()
            if entry is None:
                return ledger
            recent = [moment for moment in entry.crashes if moment > now - _CRASH_WINDOW]
            return ledger.with_(entry.model_copy(update={"crashes": [*recent, now]}))

        entry = (await self.admit(count)).find(submission_id)
        return len(entry.crashes) if entry else 1

    async def release(self, submission_id: str) -> None:
        await self.admit(lambda ledger: ledger.without(submission_id))
