"""Where a chart's points, lines and ticks go. Pure; templates/charts.html draws them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from modelyard.domain.submissions.record import Record

_TICKS = 5


class Point(NamedTuple):
    x: float
    y: float
    title: str
    low: float | None = None
    high: float | None = None
    is_bound: bool = False
    """The true x is at least this."""


class Label(NamedTuple):
    """In pixels, where its baseline starts."""

    x: float
    y: float
    text: str


class Series(NamedTuple):
    name: str
    points: list[Point]
    is_joined: bool = True


@dataclass(frozen=True)
class Scale:
    ticks: list[float]
    start: float
    end: float

    @classmethod
    def over(cls, values: Iterable[float], start: float, end: float, *, whole: bool = False) -> "Scale":
        """From and to a round number."""
        finite = [value for value in values if abs(value) < 1e15] or [0]
        low, high = min(finite), max(finite)
        rough = max(high - low, 1e-6) / _TICKS if high > low else 1
        power = 10.0 ** math.floor(math.log10(rough))
        step = max(next(power * size for size in (1, 2, 5, 10) if power * size >= rough), whole)
        first = math.floor(low / step)
        return cls([step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)], start, end)

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + min(max(share, 0), 1) * (self.end - self.start), 1)


@dataclass
class Chart:
    title: str
    x_label: str
    series: list[Series]
    mark: tuple[float, str] | None = None
    """A level line and its name."""
    from_zero: bool = True
    counts: bool = False
    """Whether x is a whole number."""
    width: int = 420
    height: int = 250
    labels: list[Label] = field(default_factory=list)
    x: Scale = field(init=False)
    y: Scale = field(init=False)

    def __post_init__(self) -> None:
        points = [point for series in self.series for point in series.points]
        heights = [value for point in points for value in (point.y, point.low, point.high) if value is not None]
        heights += [*([0] if self.from_zero else []), *(self.mark[:1] if self.mark else [])]
        self.x = Scale.over([0, *(point.x for point in points)], 46, self.width - 14, whole=self.counts)
        self.y = Scale.over(heights, self.height - 40, 12)


def charts_of(record: Record) -> list[Chart]:
    charts = []
    if record.stress:
        shares = ((float(name), seconds) for name, seconds in record.stress.percentiles.items() if name.isdecimal())
        points = [Point(share, seconds, f"{share:g}% within {seconds:.3g} s") for share, seconds in sorted(shares)]
        mean = record.stress.mean, f"mean {record.stress.mean:.3g} s"
        charts.append(Chart("Stress check: seconds a reply", "percentile", [Series("latency", points)], mean))
    if levels := sorted(record.latencies or [], key=lambda level: level.batch_size):

        def series(name: str, figure: str, unit: str) -> Series:
            figures = ((level.batch_size, getattr(level, figure)) for level in levels)
            return Series(name, [Point(x, y, f"{name} with {x} at once: {y:.3g} {unit}") for x, y in figures])

        target, rate = record.target_latency or 3.7, record.throughput_3p7s
        latencies = [series("mean", "latency_mean", "s"), series("90th percentile", "latency_p90", "s")]
        aim, reached = (target, f"target {target:g} s"), (rate, f"{rate:g} at the target") if rate else None
        throughput = [series("throughput", "throughput", "a second")]
        charts.append(Chart("Latency: seconds", "requests at once", latencies, aim, counts=True))
        charts.append(Chart("Throughput: requests a second", "requests at once", throughput, reached, counts=True))
    return charts
