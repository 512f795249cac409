"""The commands that show the engines and what they cost."""

from enum import StrEnum
from typing import Annotated

import typer

from modelyard import Client
from modelyard.results import CostRow, CostSum, EngineSummary
from modelyard_cli.commands.options import AsJson, moment
from modelyard_cli.output import counted, local_time, say, show_json, show_table


class Grouping(StrEnum):
    submission = "submission"
    owner = "owner"
    repo = "repo"


def engines(as_json: AsJson = False) -> None:
    """List the engines, with their memory and the submissions that use them."""
    found = Client().engines()
    if as_json:
        return show_json(found)
    if not found:
        return say("There are no engines.")
    rows: list[tuple[object, ...]] = []
    for engine in found:
        users = [user["submission_id"] + " (adapter)" * user["has_adapter"] for user in engine["users"]]
        users += [f"{engine['hidden_users']} private"] if engine["hidden_users"] else []
        cells = _engine_cells(engine)
        rows += [(*cells, users[0]), *((*[""] * len(cells), user) for user in users[1:])]
    heading = ("ENGINE", "STATE", "MODEL", "CONTEXT", "REPLICAS", "MEMORY", "DEVICES", "LAST USE", "USERS")
    return show_table([heading, *rows])


def _engine_cells(engine: EngineSummary) -> tuple[object, ...]:
    from modelyard.domain.engines.sizing import format_bytes

    notes = [engine["quantization"]] * (engine["quantization"] != "none")
    notes += ["dedicated"] * engine["dedicated"] + ["takes adapters"] * engine["takes_adapters"]
    return (
        engine["engine_id"] or "(private)",
        engine["state"] + " (waits for room)" * engine["waits_for_room"],
        f"{engine['model']} ({', '.join(notes)})" if notes else engine["model"],
        engine["context_length"],
        engine["replicas"],
        format_bytes(engine["memory_bytes"]) if engine["memory_bytes"] else "-",
        ", ".join(name if count == 1 else f"{count} x {name}" for name, count in engine["devices"].items()) or "-",
        local_time(engine["last_use"]) if engine["last_use"] else "-",
    )


def cost(
    since: Annotated[
        str | None, typer.Option(help="From this time (2026-03-01T14:00) or age (2h). Unset: a day before --until.")
    ] = None,
    until: Annotated[str | None, typer.Option(help="Up to this time or age. Unset: now.")] = None,
    by: Annotated[Grouping, typer.Option(help="What to sum by.")] = Grouping.submission,
    as_json: AsJson = False,
) -> None:
    """Show what the submissions cost in a period, the most expensive first."""
    report = Client().cost(since=since and moment(since), until=until and moment(until), by=by.value)
    if as_json:
        return show_json(report)
    total = report["total"]
    is_priced = total["money"] is not None

    def amounts(of: CostSum | CostRow) -> list[str]:
        money = (
            "-" if of["money"] is None else f"{of['money']:,.4f}" + " (partly priced)" * bool(of["unpriced_seconds"])
        )
        return [f"{of['engine_seconds']:,.1f}", f"{of['gpu_seconds']:,.1f}", *[money] * is_priced]

    rows = [(by.upper(), "ENGINE SECONDS", "GPU SECONDS", *["MONEY"] * is_priced)]
    rows += [(row["name"], *amounts(row)) for row in report["rows"]]
    rows += [("Total", *amounts(total))]
    rows += [("All engines", *amounts(report["engines_total"]))] if report["engines_total"] else []
    show_table(rows)
    submissions = counted(sum(row["submissions"] for row in report["rows"]), "submission")
    say(f"{submissions}, from {local_time(report['since'])} to {local_time(report['until'])}.")
    if unpriced := total["unpriced_seconds"]:
        say(f"No price_per_hour is set for the hardware of {unpriced:,.1f} engine seconds; see docs/how-to/cost.md.")
    return None
