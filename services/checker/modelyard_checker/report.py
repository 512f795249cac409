"""Computes the statistics of one stress round. Pure."""

from statistics import fmean, quantiles
from typing import NamedTuple

from modelyard.domain.submissions.events import Checked

PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)


class Outcome(NamedTuple):
    seconds: float
    error: str | None = None


def report_of(outcomes: list[Outcome], rounds: int) -> Checked:
    """Percentiles are interpolated linearly, and a failed request counts with the time that it took."""
    times = [outcome.seconds for outcome in outcomes]
    cuts = quantiles(times, n=100, method="inclusive") if len(times) > 1 else times * 99
    return Checked(
        requests=len(outcomes),
        failures=sum(outcome.error is not None for outcome in outcomes),
        percentiles={str(percentile): cuts[percentile - 1] for percentile in PERCENTILES},
        mean=fmean(times),
        rounds=rounds,
    )


def describe(report: Checked) -> str:
    percentiles = ", ".join(f"p{name} {seconds:.2f}" for name, seconds in report.percentiles.items())
    return f"{report.requests} requests, {report.failures} failed; mean {report.mean:.2f} s; {percentiles}"
