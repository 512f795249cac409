"""Builds the `profiled` event, with a reason if there is no throughput figure. Pure."""

from modelyard.domain.submissions.events import LatencyLevel, Profiled
from modelyard_checker.profiling.curve import Timings, levels_of, throughput_at
from modelyard_checker.profiling.search import Budget


def profile_of(timings: Timings, target: float, budget: Budget, fault: str | None) -> Profiled:
    """`fault` is the engine's error, if one cut the profile short."""
    levels = levels_of(timings)
    figure = throughput_at(levels, target)
    reason = _why_none(levels, target, budget, fault) if figure is None else None
    return Profiled(latencies=levels or None, throughput_3p7s=figure, target_latency=target, reason=reason)


def _why_none(levels: list[LatencyLevel], target: float, budget: Budget, fault: str | None) -> str:
    if not levels:
        return fault or f"No request ended within the profile's {budget.seconds:g} s."
    if levels[0].latency_mean > target:
        return f"A single request takes {levels[0].latency_mean:.3g} s, which is over the target of {target:g} s."
    top = levels[-1]
    so_far = f"With {top.batch_size} at once a request takes {top.latency_mean:.3g} s, under the target of {target:g} s"
    if fault:
        return f"{so_far}. {fault}"
    if top.batch_size >= budget.concurrency:
        return f"{so_far}, and the profile sends no more at once."
    return f"{so_far}, and the profile's {budget.seconds:g} s and {budget.requests} requests reach no further."


def describe(profile: Profiled) -> str:
    levels = ", ".join(f"{level.latency_mean:.3g} s at {level.batch_size}" for level in profile.latencies or ())
    figure = profile.reason or f"That is {profile.throughput_3p7s} requests a second at {profile.target_latency:g} s."
    return f"Profile: mean latency {levels}. {figure}" if levels else f"No profile. {figure}"
