"""The figures of two records as text, with a note where the two were not measured alike. Pure."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from pydantic import BaseModel

from modelyard.domain.submissions.record import Record


class ComparedFigure(BaseModel):
    """For people. The numbers themselves are in the records."""

    name: str
    left: str | None
    right: str | None
    note: str | None


class _Figure(NamedTuple):
    name: str
    text: Callable[[Record], str | None]
    conditions: Callable[[Record], object] = lambda _: None
    caveat: str = ""
    """What to say if the conditions differ."""


def figures_of(left: Record, right: Record) -> list[ComparedFigure]:
    """A figure that neither has is left out."""
    figures = []
    for figure in _FIGURES:
        one, other = figure.text(left), figure.text(right)
        is_unlike = one and other and figure.conditions(left) != figure.conditions(right)
        if one or other:
            note = figure.caveat if is_unlike else None
            figures.append(ComparedFigure(name=figure.name, left=one, right=other, note=note))
    return figures


def _field(path: str, pattern: str) -> Callable[[Record], str | None]:
    def text(record: Record) -> str | None:
        value: object = record
        for name in path.split("."):
            value = getattr(value, name, None)
        return None if value is None else pattern.format(value)

    return text


def _with_interval(value: float | None, interval: list[float] | None, style: str) -> str | None:
    if value is None:
        return None
    return f"{value:{style}}" + (f" (95% interval {interval[0]:{style}} to {interval[1]:{style}})" if interval else "")


def _throughput(record: Record) -> str | None:
    if record.throughput_at_least:
        figure = f"at least {record.throughput_at_least:g} requests/s within"
    elif record.throughput_3p7s is not None:
        figure = f"{record.throughput_3p7s:g} requests/s at"
    else:
        return None
    company = ", beside other requests" if record.profile_had_company else ""
    return f"{figure} {record.target_latency or 3.7:g} s{company}"


def _percentile(name: str) -> Callable[[Record], str | None]:
    def text(record: Record) -> str | None:
        seconds = record.stress.percentiles.get(name) if record.stress else None
        return None if seconds is None else f"{seconds:.3g} s"

    return text


def _kl(record: Record) -> str | None:
    if (fidelity := record.fidelity) is None:
        return None
    error = "" if fidelity.kl_standard_error is None else f" ± {fidelity.kl_standard_error:.2g}"
    return f"{fidelity.kl_mean:g}{error}"


def _gpus(record: Record) -> str | None:
    return ", ".join(f"{count} x {name}" for name, count in (record.gpu_counts or {}).items()) or None


_MACHINE = attrgetter("engine", "gpu_counts", "imported"), "They were measured on different engines or hardware."
_DATASET = _field("fidelity.dataset", "{}"), "They were measured on different datasets."
_FIGURES = (
    _Figure(
        "Rating",
        lambda record: _with_interval(record.celo_rating, record.celo_interval, ".0f"),
        lambda record: record.celo_interval is None,
        "The imported rating is on another scale.",
    ),
    _Figure("Battles", _field("num_battles", "{:,}")),
    _Figure("Won", _field("win_ratio", "{:.1%}")),
    _Figure(
        "Family-friendly",
        lambda record: _with_interval(record.family_friendly_score, record.family_friendly_interval, ".0%"),
        attrgetter("family_friendly_classifier", "family_friendly_set"),
        "They had different classifiers or conversations.",
    ),
    _Figure(
        "Perplexity",
        _field("perplexity", "{:g}"),
        attrgetter("perplexity_text", "model_architecture"),
        "Perplexities compare only with the same text and tokenizer.",
    ),
    _Figure("Mean KL from its source", _kl, *_DATASET),
    _Figure("KL, 99th percentile", _field("fidelity.kl_p99", "{:g}"), *_DATASET),
    _Figure("Same top token", _field("fidelity.same_top_token", "{:.1%}"), *_DATASET),
    _Figure("Perplexity ratio", _field("fidelity.perplexity_ratio", "{:g}"), *_DATASET),
    _Figure("Throughput", _throughput, *_MACHINE),
    _Figure("Latency alone, mean", _field("stress.mean", "{:.3g} s"), *_MACHINE),
    _Figure("Latency alone, median", _percentile("50"), *_MACHINE),
    _Figure("Latency alone, 90th percentile", _percentile("90"), *_MACHINE),
    _Figure("Start of its engine", _field("cold_start.total", "{:.1f} s")),
    _Figure("Parameters", _field("model_num_parameters", "{:,}")),
    _Figure("Architecture", _field("model_architecture", "{}")),
    _Figure("Engine", _field("engine", "{}")),
    _Figure("GPUs", _gpus),
    _Figure("Engine time so far", _field("engine_seconds", "{:,.0f} s")),
    _Figure("GPU time so far", lambda record: f"{record.gpu_seconds:,.0f} s" if record.gpu_seconds else None),
)
