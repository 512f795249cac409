"""The ledger of reserved memory and of those who wait for some. It is one row, so reserving is one compare-and-set."""

from pydantic import BaseModel, Field

from modelyard.domain.engines.sizing import Hardware, Need

UPLOAD_VERSION = 2
"""The release whose deployer and reaper know that an entry may be an uploader's, and not an engine's."""
# No engine's id has a slash.
_UPLOAD = "upload/"


def upload_entry(submission_id: str) -> str:
    """What stands in an engine's place while an uploader quantizes that submission."""
    return _UPLOAD + submission_id


class Reservation(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    engine_id: str = Field(validation_alias="submission_id", serialization_alias="submission_id")
    """Stored under the name that format 1 gave it."""
    need: Need
    replicas: int
    since: float
    devices: list[list[str]] | None = None
    """The device ids of each placed replica; None while no replica is placed."""
    node: str | None = None
    """On a cluster, the kind of node. Kubernetes does the scheduling, so such a reservation never waits here."""
    awaits_scorer: bool = False
    """A placeholder, which is not in the queue yet: it waits for its scorer, or for hardware that it fits."""

    @property
    def upload_of(self) -> str | None:
        """The submission, if the memory is for quantizing it."""
        return self.engine_id.removeprefix(_UPLOAD) if self.engine_id.startswith(_UPLOAD) else None

    @property
    def placed(self) -> int:
        """The replicas that should run now."""
        return min(self.replicas, len(self.devices or []))


class Ledger(BaseModel, frozen=True):
    reservations: list[Reservation] = []
    """In order of arrival."""

    @property
    def of_engines(self) -> list[Reservation]:
        return [entry for entry in self.reservations if not entry.upload_of]

    def find(self, engine_id: str) -> Reservation | None:
        return next((entry for entry in self.reservations if entry.engine_id == engine_id), None)

    def with_(self, reservation: Reservation) -> "Ledger":
        if self.find(reservation.engine_id) is None:
            return Ledger(reservations=[*self.reservations, reservation])
        same = reservation.engine_id
        return Ledger(reservations=[reservation if old.engine_id == same else old for old in self.reservations])

    def without(self, engine_id: str) -> "Ledger":
        return Ledger(reservations=[entry for entry in self.reservations if entry.engine_id != engine_id])


def free_memory(ledger: Ledger, hardware: Hardware) -> dict[str, int]:
    free = {device.id: device.memory for device in hardware.devices}
    for entry in ledger.reservations:
        for device in (device for replica in entry.devices or [] for device in replica if device in free):
            free[device] -= entry.need.memory
    return free
