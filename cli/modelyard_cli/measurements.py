"""Prints a record's profile, scores and fidelity in a few readable lines."""

from modelyard.results import Fidelity, Record
from modelyard_cli.output import show, show_table


def measurement_rows(record: Record) -> list[tuple[str, str]]:
    return [
        ("Throughput", _throughput(record)),
        ("Family-friendly", _score(record)),
        ("Perplexity", _perplexity(record)),
    ]


def show_fidelity(figures: Fidelity) -> None:
    error = "" if figures["kl_standard_error"] is None else f" ± {figures['kl_standard_error']:.2g}"
    show_table(
        [
            ("Mean KL", f"{figures['kl_mean']:g}{error}"),
            ("99th percentile", f"{figures['kl_p99']:g}"),
            ("Same top token", f"{figures['same_top_token']:.1%}"),
            ("Perplexity ratio", f"{figures['perplexity_ratio']:g}"),
            ("Tokens", f"{figures['tokens']:,}, of the dataset {figures['dataset']}"),
        ]
    )
    show(f"\n{figures['summary']}")


def _throughput(record: Record) -> str:
    figure, target = record["throughput_3p7s"], record["target_latency"]
    if figure is not None:
        notes = [f"{figure} requests a second at a mean latency of {target} s"]
    elif bound := record.get("throughput_at_least"):
        notes = [f"at least {bound} requests a second; the mean latency stayed under the target of {target} s"]
    else:
        return _none(record["throughput_reason"])
    notes += ["reused from an earlier profile"] if record.get("profile_reused") else []
    notes += ["the engine had other requests meanwhile"] if record.get("profile_had_company") else []
    return "; ".join(notes)


def _score(record: Record) -> str:
    if record["family_friendly_score"] is None:
        return _none(record["family_friendly_reason"])
    # An older gateway gives no interval.
    ends = record.get("family_friendly_interval")
    interval = f" (95% interval {ends[0]:.0%} to {ends[1]:.0%})" if ends else ""
    return (
        f"{record['family_friendly_score']:.0%}{interval}, from {record['family_friendly_replies']} "
        f"replies judged by {record['family_friendly_classifier']}"
    )


def _perplexity(record: Record) -> str:
    return _none(record["perplexity_reason"]) if record["perplexity"] is None else str(record["perplexity"])


def _none(reason: str | None) -> str:
    return f"none. {reason}" if reason else "none"
