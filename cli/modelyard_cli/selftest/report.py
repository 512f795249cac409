"""The selftest's report, as Markdown that also reads well in a terminal. Pure."""

from collections.abc import Iterator, Sequence

from modelyard.domain.engines.sizing import format_bytes
from modelyard.results import Device
from modelyard_cli.selftest.outcome import Outcome

_PHASES = {"fetching": "Fetch", "loading": "Load", "compiling": "Compile", "warming_up": "Warm up", "total": "Start"}


def report_lines(model: str, outcomes: Sequence[Outcome]) -> Iterator[str]:
    reports = [outcome.report for outcome in outcomes if outcome.report]
    facts = {"model": [model], "engine": [outcome.engine for outcome in outcomes if outcome.engine]}
    facts["runtime"] = [report["runtime"] for report in reports]
    facts["devices"] = [_described(device) for report in reports for device in report["devices"]]
    facts |= {name: [version] for report in reports for name, version in report["versions"].items()}
    yield from _table(
        [("What", "Found"), *((name, "; ".join(dict.fromkeys(all_))) for name, all_ in facts.items() if all_)]
    )
    yield ""
    heading = ("Step", "Result", "Seconds", "Reserved", "Used", *_PHASES.values(), "KL", "Same top")
    yield from _table([heading, *map(_row, outcomes)])
    notes = [f"- {outcome.step}: {note}".replace("\n", "\n    ") for outcome in outcomes for note in outcome.notes]
    yield from ["", *notes] if notes else []


def _described(device: Device) -> str:
    parts = {"": format_bytes(device["total_memory"]), "compute capability ": device["compute_capability"]}
    parts["driver "] = device["driver"]
    return f"{device['name']} ({', '.join(f'{label}{value}' for label, value in parts.items() if value)})"


def _row(outcome: Outcome) -> tuple[str, ...]:
    report, start, fidelity = outcome.report, dict(outcome.cold_start or {}), outcome.fidelity
    memory = (report["reserved_bytes"], report["used_bytes"]) if report else (None, None)
    return (
        outcome.step,
        outcome.result,
        f"{outcome.seconds:.0f}",
        *(format_bytes(size) if size else "-" for size in memory),
        *("-" if start.get(phase) is None else f"{start[phase]:.1f}" for phase in _PHASES),
        f"{fidelity['kl_mean']:.4f}" if fidelity else "-",
        f"{fidelity['same_top_token']:.1%}" if fidelity else "-",
    )


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        yield "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |"
