"""Prints a record's profile, scores and fidelity in a few readable lines."""

from operator import itemgetter

from modelyard.results import Fidelity, Record
from modelyard_cli.output import show, show_table


def show_measurements(record: Record) -> None:
    if levels := record["latencies"]:
        show("")
        figures = itemgetter("throughput", "latency_mean", "latency_p50", "latency_p90")
        rows = [(level["batch_size"], *(f"{figure:.2f}" for figure in figures(level))) for level in levels]
        show_table([("CONCURRENCY", "REQUESTS/S", "MEAN S", "P50 S", "P90 S"), *rows])
    show("")
    show_table(
        [("Throughput", _throughput(record)), ("Family-friendly", _score(record)), ("Perplexity", _perplexity(record))]
    )
    # An older gateway gives neither field.
    if fidelity := record.get("fidelity"):
        show("")
        show_fidelity(fidelity)
    elif reason := record.get("fidelity_reason"):
        show(f"\nNo fidelity. {reason}")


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
    if record["throughput_3p7s"] is None:
        return _none(record["throughput_reason"])
    notes = [f"{record['throughput_3p7s']} requests a second at a mean latency of {record['target_latency']} s"]
    notes += ["reused from an earlier profile"] if record.get("profile_reused") else []
    notes += ["the engine had other requests meanwhile"] if record.get("profile_had_company") else []
    return "; ".join(notes)


def _score(record: Record) -> str:
    if record["family_friendly_score"] is None:
        return _none(record["family_friendly_reason"])
    return (
        f"{record['family_friendly_score']} ± {record['family_friendly_standard_error']}, from "
        f"{record['family_friendly_replies']} replies judged by {record['family_friendly_classifier']}"
    )


def _perplexity(record: Record) -> str:
    return _none(record["perplexity_reason"]) if record["perplexity"] is None else str(record["perplexity"])


def _none(reason: str | None) -> str:
    return f"none. {reason}" if reason else "none"
