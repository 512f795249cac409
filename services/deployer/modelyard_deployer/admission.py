"""Who gets room, and on which devices. Pure."""

from modelyard.domain.sizing import Hardware, Need, in_units
from modelyard.errors import SubmissionError
from modelyard.runtimes.ledger import Ledger, Reservation


def admit(ledger: Ledger, hardware: Hardware, now: float, overtake_limit: float) -> Ledger:
    """In order of arrival. A waiter that does not fit is passed until it has waited `overtake_limit`."""
    free = free_memory(ledger, hardware)
    for waiter in (entry for entry in ledger.reservations if entry.devices is None):
        devices = _place(waiter.need, waiter.replicas, free)
        if devices is not None:
            ledger = ledger.with_(waiter.model_copy(update={"devices": devices}))
            free = free_memory(ledger, hardware)
        elif now - waiter.since >= overtake_limit and could_ever_fit(waiter.need, waiter.replicas, hardware):
            break
    return ledger


def free_memory(ledger: Ledger, hardware: Hardware) -> dict[str, int]:
    free = {device.id: device.memory for device in hardware.devices}
    for entry in ledger.reservations:
        for device in (device for replica in entry.devices or [] for device in replica if device in free):
            free[device] -= entry.need.memory
    return free


def could_ever_fit(need: Need, replicas: int, hardware: Hardware) -> bool:
    return _place(need, replicas, free_memory(Ledger(), hardware)) is not None


def too_many_replicas(need: Need, replicas: int) -> SubmissionError:
    return SubmissionError(
        "model_too_big",
        f"{replicas} replicas of {in_units(need.devices * need.memory)} each would not fit even on an empty machine.",
        "Ask for fewer replicas.",
    )


def reason_to_wait(waiter: Reservation, ledger: Ledger, hardware: Hardware) -> str:
    free = free_memory(ledger, hardware)
    if _place(waiter.need, waiter.replicas, free) is not None:
        ahead = next(entry for entry in ledger.reservations if entry.devices is None)
        return f"Waiting behind {ahead.submission_id}, which needs more room and has waited longer."
    shares = waiter.need.devices * waiter.replicas
    wanted = in_units(waiter.need.memory) if shares == 1 else f"{shares} shares of {in_units(waiter.need.memory)}"
    where = "GPU memory" if any(device.is_gpu for device in hardware.devices) else "main memory"
    holders = [entry.submission_id for entry in ledger.reservations if entry.devices]
    others = f" and {len(holders) - 5} more" if len(holders) > 5 else ""
    return (
        f"Waiting for {wanted} of {where}; {in_units(max(0, *free.values()))} is free. "
        f"In use by {', '.join(holders[:5]) or 'nothing'}{others}."
    )


def _place(need: Need, replicas: int, free: dict[str, int]) -> list[list[str]] | None:
    """The fullest devices that fit, which keeps whole GPUs for large models; but replicas apart if they can be."""
    free = dict(free)
    placed: list[list[str]] = []
    for _ in range(replicas):
        roomy = [device for device, memory in free.items() if memory >= need.memory]
        roomy.sort(key=lambda device: (sum(device in replica for replica in placed), free[device]))
        if len(roomy) < need.devices:
            return None
        placed.append(roomy[: need.devices])
        for device in placed[-1]:
            free[device] -= need.memory
    return placed
