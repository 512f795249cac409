"""The leaderboard's plot of rating against throughput: its points, labels that do not overlap, and who is missing."""

from typing import NamedTuple

from modelyard.domain.submissions.record import Record
from modelyard_gateway.web.charts import Chart, Label, Point, Series

# Labels are in a monospaced font of 12 pixels, so that their size is known here.
_LETTER, _LINE, _DOT = 7.3, 14, 5
_NAMED = 5


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Box") -> bool:
        return (
            self.left < other.right and other.left < self.right and self.top < other.bottom and other.top < self.bottom
        )


def rating_against_throughput(records: list[Record], places: dict[str, int], width: int, height: int) -> Chart | None:
    """Where there is room a point has its place, and where there is more its id too. The best are served first."""
    points, texts = [], []
    for record in sorted(records, key=lambda record: places.get(record.submission_id, len(places))):
        name, rating, rate = record.submission_id, record.celo_rating, _throughput(record)
        if record.celo_interval and rating is not None and rate:
            place, is_bound = f"#{places.get(name, '')}", not record.throughput_3p7s
            title = f"{place} {name}: rated {rating:.0f}, {'at least ' * is_bound}{rate:g} a second"
            low, high = record.celo_interval
            points.append(Point(rate, rating, title, low, high, is_bound))
            texts.append((place, f"{place} {name}"))
    if not points:
        return None
    series, x_label = [Series("", points, is_joined=False)], "requests a second at the target latency"
    chart = Chart("Rating against throughput", x_label, series, from_zero=False, width=width, height=height)
    spots = [(chart.x(point.x), chart.y(point.y)) for point in points]
    chart.labels = _labels(spots, texts, Box(chart.x.start, 0, width, chart.y.start + 5))
    return chart


def notes_on_plot(records: list[Record]) -> list[str]:
    """Sentences on the models that it lacks, or has only roughly."""
    rated = [record for record in records if record.celo_interval]
    notes = []
    if any(record.throughput_at_least and not record.throughput_3p7s for record in rated):
        notes.append("A hollow point is a lower bound: that model never got as slow as the target latency.")
    if names := [record.submission_id for record in rated if not _throughput(record)]:
        more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        notes.append(f"Not plotted, for lack of a throughput: {', '.join(names[:_NAMED])}{more}.")
    if unrated := len(records) - len(rated):
        notes.append(f"Not plotted, for lack of a rating here: {unrated} model{'s' * (unrated > 1)}.")
    return notes


def _throughput(record: Record) -> float | None:
    return record.throughput_3p7s or record.throughput_at_least


def _labels(spots: list[tuple[float, float]], texts: list[tuple[str, str]], room: Box) -> list[Label]:
    """Every point tries its short text before any tries its long one."""
    dots = [Box(x - _DOT, y - _DOT, x + _DOT, y + _DOT) for x, y in spots]
    placed: dict[int, tuple[Box, str]] = {}
    for length in (0, 1):
        for number, spot in enumerate(spots):
            width = _LETTER * len(texts[number][length])
            taken = [*dots, *(box for other, (box, _) in placed.items() if other != number)]
            # A label that reaches across the plot could be taken for another point's.
            for box in _boxes_around(*spot, width) if width < (room.right - room.left) / 3 else []:
                is_inside = room.left <= box.left and box.right <= room.right and room.top <= box.top
                if is_inside and box.bottom <= room.bottom and not any(map(box.overlaps, taken)):
                    placed[number] = box, texts[number][length]
                    break
    return [Label(round(box.left, 1), round(box.bottom - 3, 1), text) for box, text in placed.values()]


def _boxes_around(x: float, y: float, width: float) -> list[Box]:
    """To the right and the left, and then, if it is short, above and below."""
    beside = [(left, y - _LINE / 2) for left in (x + _DOT + 3, x - _DOT - 3 - width)]
    stacked = [(x - width / 2, top) for top in (y - _DOT - 1 - _LINE, y + _DOT + 1) if width < 6 * _LETTER]
    return [Box(left, top, left + width, top + _LINE) for left, top in (*beside, *stacked)]
