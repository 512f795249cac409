"""Who has room on which device, and who waits. It is one row, so that reserving is a single compare-and-set."""

from pydantic import BaseModel

from modelyard.domain.engines.sizing import Need


class Reservation(BaseModel, frozen=True):
    submission_id: str
    need: Need
    replicas: int
    since: float
    devices: list[list[str]] | None = None
    """The device ids of each replica that has room; None while it waits for its first."""
    node: str | None = None
    """On a cluster, the kind of node. The scheduler finds the room there, so such a reservation never waits."""
    awaits_scorer: bool = False
    """Such a one is not yet in the queue."""
    crashes: list[float] = []

    @property
    def placed(self) -> int:
        """The replicas that should run now."""
        return min(self.replicas, len(self.devices or []))


class Ledger(BaseModel, frozen=True):
    reservations: list[Reservation] = []
    """In order of arrival."""

    def find(self, submission_id: str) -> Reservation | None:
        return next((entry for entry in self.reservations if entry.submission_id == submission_id), None)

    def with_(self, reservation: Reservation) -> "Ledger":
        if self.find(reservation.submission_id) is None:
            return Ledger(reservations=[*self.reservations, reservation])
        same = reservation.submission_id
        return Ledger(reservations=[reservation if old.submission_id == same else old for old in self.reservations])

    def without(self, submission_id: str) -> "Ledger":
        return Ledger(reservations=[entry for entry in self.reservations if entry.submission_id != submission_id])
