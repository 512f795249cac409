"""Placement: decides which engines get memory, and on which devices. Pure."""

from collections.abc import Container, Sequence

from modelyard.domain.engines.ledger import Ledger, Reservation, free_memory
from modelyard.domain.engines.sizing import Fit, Hardware, Need, format_bytes
from modelyard.errors import SubmissionError


def admit(
    ledger: Ledger, hardware: Hardware, now: float, overtake_limit: float, protected: Container[str] = ()
) -> Ledger:
    """Place in order of arrival. Others may overtake an entry that does not fit, for `overtake_limit` seconds.

    The `protected` models never leave by themselves, so an entry that cannot fit beside them holds up nobody.
    """
    if hardware.nodes:
        return Ledger(reservations=[_on_a_node(entry, hardware) for entry in ledger.reservations])
    ledger = _grow(ledger, hardware, [entry for entry in ledger.reservations if entry.engine_id in protected])
    for waiter in _queue(ledger):
        devices = _place(waiter.need, waiter.replicas, free_memory(ledger, hardware))
        if len(devices) == waiter.replicas:
            ledger = ledger.with_(waiter.model_copy(update={"devices": devices}))
        elif now - waiter.since >= overtake_limit and _fits_beside(waiter, ledger, hardware, protected):
            return ledger
    return _grow(ledger, hardware, ledger.reservations)


def _grow(ledger: Ledger, hardware: Hardware, entries: list[Reservation]) -> Ledger:
    """Places the extra replicas of serving models, as far as they fit."""
    for entry in (entry for entry in entries if entry.devices and entry.placed < entry.replicas):
        devices = _place(entry.need, entry.replicas, free_memory(ledger, hardware), entry.devices or [])
        ledger = ledger.with_(entry.model_copy(update={"devices": devices}))
    return ledger


def is_on(reservation: Reservation, hardware: Hardware) -> bool:
    """Whether the reservation's node and devices still exist."""
    places = (node for node in hardware.nodes or [hardware] if node.name == reservation.node)
    held = {name for replica in reservation.devices or [] for name in replica}
    return any(held <= {device.id for device in place.devices} for place in places)


def _queue(ledger: Ledger) -> list[Reservation]:
    return [entry for entry in ledger.reservations if entry.devices is None and not entry.awaits_scorer]


def _on_a_node(entry: Reservation, hardware: Hardware) -> Reservation:
    node = next((node for node in hardware.nodes if node.name == entry.node), None)
    if node is None:
        return entry
    replica = entry.devices[0] if entry.devices else [device.id for device in node.devices[: entry.need.devices]]
    return entry.model_copy(update={"devices": [replica] * entry.replicas})


def could_ever_fit(need: Need, replicas: int, hardware: Hardware) -> bool:
    return len(_place(need, replicas, free_memory(Ledger(), hardware))) == replicas


def _staying(ledger: Ledger, protected: Container[str]) -> Ledger:
    return Ledger(reservations=[one for one in ledger.reservations if one.devices and one.engine_id in protected])


def _fits_beside(waiter: Reservation, ledger: Ledger, hardware: Hardware, protected: Container[str]) -> bool:
    missing = waiter.replicas - waiter.placed
    return len(_place(waiter.need, missing, free_memory(_staying(ledger, protected), hardware))) == missing


def require_possible(fit: Fit, replicas: int) -> None:
    """A cluster may get more nodes, but one machine stays as it is."""
    if not fit.hardware.name and not could_ever_fit(fit.need, replicas, fit.hardware):
        each = format_bytes(fit.need.devices * fit.need.memory)
        message = f"{replicas} replicas of {each} each would not fit even on an empty machine."
        raise SubmissionError("model_too_big", message, "Ask for fewer replicas.")


def reason_to_wait(waiter: Reservation, ledger: Ledger, hardware: Hardware, protected: Container[str] = ()) -> str:
    free = free_memory(ledger, hardware)
    missing = waiter.replicas - waiter.placed
    ahead = next((entry for entry in _queue(ledger) if _fits_beside(entry, ledger, hardware, protected)), None)
    if ahead and len(_place(waiter.need, missing, free)) == missing:
        return f"Waiting behind {ahead.engine_id}, which needs more memory and has waited longer."
    shares = waiter.need.devices * missing
    wanted = (
        format_bytes(waiter.need.memory) if shares == 1 else f"{shares} shares of {format_bytes(waiter.need.memory)}"
    )
    where = "GPU memory" if hardware.has_gpus else "main memory"
    if (staying := _staying(ledger, protected)).reservations and not _fits_beside(waiter, ledger, hardware, protected):
        most = format_bytes(max([0, *free_memory(staying, hardware).values()]))
        return (
            f"It needs {wanted} of {where}, but at most {most} can become free beside {_holders(staying)}. "
            "Those are pinned or aliased, or score for such a model. Tear one down or scale it down, or add hardware."
        )
    most = format_bytes(max([0, *free.values()]))
    return f"Waiting for {wanted} of {where}; {most} is free. In use by {_holders(ledger)}."


def _holders(ledger: Ledger) -> str:
    names = [entry.engine_id for entry in ledger.reservations if entry.devices]
    return (", ".join(names[:5]) or "nothing") + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _place(need: Need, replicas: int, free: dict[str, int], held: Sequence[list[str]] = ()) -> list[list[str]]:
    """Choose the fullest devices that fit, which keeps whole GPUs for large models, but spread replicas if possible.

    Places as many replicas as fit, after those that are `held` already.
    """
    free = dict(free)
    placed = list(held)
    while len(placed) < replicas:
        roomy = [device for device, memory in free.items() if memory >= need.memory]
        roomy.sort(key=lambda device: (sum(device in replica for replica in placed), free[device]))
        if len(roomy) < need.devices:
            break
        placed.append(roomy[: need.devices])
        for device in placed[-1]:
            free[device] -= need.memory
    return placed
