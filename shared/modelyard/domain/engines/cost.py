"""What engines cost, and how that is divided among their users. Pure."""

import math
from typing import NamedTuple

from pydantic import BaseModel

from modelyard.domain.engines.ledger import Reservation
from modelyard.domain.engines.sizing import Hardware

_MOST_SPANS = 500


class Amount(NamedTuple):
    engine_seconds: float = 0.0
    gpu_seconds: float = 0.0
    money: float | None = None
    """None if none of the hardware has a price."""

    def times(self, factor: float) -> "Amount":
        money = None if self.money is None else self.money * factor
        return Amount(self.engine_seconds * factor, self.gpu_seconds * factor, money)

    def plus(self, other: "Amount") -> "Amount":
        money = None if self.money is None and other.money is None else (self.money or 0) + (other.money or 0)
        return Amount(self.engine_seconds + other.engine_seconds, self.gpu_seconds + other.gpu_seconds, money)


class Span(NamedTuple):
    start: float
    end: float
    rate: Amount
    """For each second."""

    @property
    def amount(self) -> Amount:
        return self.rate.times(self.end - self.start)


class Cost(BaseModel, frozen=True):
    """Of one submission, or of one whole engine."""

    spans: list[Span] = []

    def total(self, since: float = -math.inf, until: float = math.inf) -> Amount:
        total = Amount()
        for span in self.spans:
            if (seconds := min(span.end, until) - max(span.start, since)) > 0:
                total = total.plus(span.rate.times(seconds))
        return total

    def unpriced_seconds(self, since: float, until: float) -> float:
        """The engine seconds that the money leaves out."""
        unpriced = (span for span in self.spans if span.rate.money is None)
        return sum(
            span.rate.engine_seconds * max(min(span.end, until) - max(span.start, since), 0) for span in unpriced
        )

    def with_(self, span: Span) -> "Cost":
        """A span that has been added before changes nothing."""
        last = self.spans[-1] if self.spans else None
        if last and span.end <= last.end:
            return self
        if last and (last.end, last.rate) == (span.start, span.rate):
            return Cost(spans=[*self.spans[:-1], last._replace(end=span.end)])
        spans = [*self.spans, span]
        return Cost(spans=_with_fewer(spans) if len(spans) > _MOST_SPANS else spans)


def _with_fewer(spans: list[Span]) -> list[Span]:
    """Joins the two neighbours that cover the least time. The total stays the same."""
    at = min(range(len(spans) - 1), key=lambda number: spans[number + 1].end - spans[number].start)
    first, second = spans[at : at + 2]
    rate = first.amount.plus(second.amount).times(1 / (second.end - first.start))
    return [*spans[:at], Span(first.start, second.end, rate), *spans[at + 2 :]]


class Charge(NamedTuple):
    span: Span
    users: list[str]


class Meter(BaseModel, frozen=True):
    """An engine has cost `rate` for each second since `since`, in equal parts for `users`."""

    since: float
    rate: Amount
    users: list[str]
    charge: Charge | None = None
    """The span before this one. It is kept here until it is certain to be in the rows of the engine and its users."""


def rate_of(reservation: Reservation | None, hardware: Hardware | None, replicas: int) -> Amount:
    """A process holds the reserved share of each of its devices, and a pod holds whole GPUs."""
    if not (reservation and reservation.devices and replicas):
        return Amount()
    nodes = (hardware.nodes or [hardware]) if hardware else []
    devices = {device.id: device for node in nodes if node.name == reservation.node for device in node.devices}
    rate = Amount(engine_seconds=replicas)
    for names in (reservation.devices[:1] * replicas) if reservation.node else reservation.devices[:replicas]:
        for device in filter(None, map(devices.get, names)):
            share = 1 if reservation.node and device.is_gpu else reservation.need.memory / device.total_memory
            money = None if device.price_per_hour is None else share * device.price_per_hour / 3600
            rate = rate.plus(Amount(0, share * device.is_gpu, money))
    return rate
