"""The judges commands: add, list, remove and check."""

import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from modelyard import Client, ModelyardError, results
from modelyard_cli.commands.options import AsJson
from modelyard_cli.output import counted, say, show, show_json, show_table

if TYPE_CHECKING:
    from modelyard.domain.evaluations.labelled_pairs import JudgeReport, LabelledPair

app = typer.Typer(no_args_is_help=True, help="Add external judges, and measure any judge on labelled pairs.")
Name = Annotated[str, typer.Argument(help="Your name for the judge, such as big-judge.")]
_BUSY = ("rate_limited", "too_many_chats")


@app.command(epilog="Example: modelyard judges add big-judge --url https://api.example.com/v1 --model big < key.txt")
def add(
    name: Name,
    url: Annotated[str, typer.Option(help="The service's base URL, which usually ends in /v1.")],
    model: Annotated[str, typer.Option(help="The model's name at the service.")],
    max_calls: Annotated[int, typer.Option(min=0, help="The most calls in a day, by UTC. A pair takes two.")] = 10_000,
    concurrency: Annotated[int, typer.Option(min=1, max=64, help="The most calls at once.")] = 4,
    no_key: Annotated[bool, typer.Option("--no-key", help="Read no key: the service needs none.")] = False,
) -> None:
    """Add an OpenAI-compatible service, or replace one. Its key is read from the terminal or standard input."""
    key = "" if no_key else _read_key()
    added = Client().add_judge(name, url, model, key, max_calls=max_calls, concurrency=concurrency)
    show(f"Added {name}{'' if key else ', without a key'}")
    say(f"Whoever names it as a judge sends their conversations to {added['url']}.")


def _read_key() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("API key (empty for none)", default="", show_default=False, hide_input=True)).strip()
    return sys.stdin.read().lstrip("\ufeff").strip()


@app.command("list")
def list_(as_json: AsJson = False) -> None:
    """List the external judges, without their keys."""
    found = Client().judges()
    if as_json:
        return show_json(found)
    rows = [
        (one["name"], one["url"], one["model"], f"{one['calls_today']} of {one['max_calls']}", one["concurrency"])
        for one in found
    ]
    return show_table([("NAME", "URL", "MODEL", "CALLS TODAY", "AT ONCE"), *rows])


@app.command()
def remove(name: Name) -> None:
    """Delete an external judge and its key."""
    Client().remove_judge(name)
    show(f"Removed {name}")


@app.command(epilog="Example: modelyard judges check big-judge pairs.jsonl")
def check(
    name: Annotated[str, typer.Argument(help="A scorer's or a chat model's id or alias, or an external judge.")],
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="Rows of prompt, left, right and winner; - for stdin.")],
    criteria: Annotated[str | None, typer.Option(help="What a chat judge looks for.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Judge only this many pairs, from the start.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure how often a judge picks the reply that the file labels as the winner."""
    from modelyard.domain.evaluations.labelled_pairs import MAX_BATCH, report_on
    from modelyard.domain.evaluations.records import PairVerdict
    from modelyard.parsing.labelled_pairs import MAX_BYTES, read_labelled_pairs

    pairs = read_labelled_pairs(file.read(MAX_BYTES + 1), str(getattr(file, "name", "")))[:limit]
    client, verdicts = Client(), list[PairVerdict]()
    for start in range(0, len(pairs), MAX_BATCH):
        verdicts += [PairVerdict(**one) for one in _judged(client, name, pairs[start : start + MAX_BATCH], criteria)]
        if sys.stderr.isatty():
            print(
                f"Judged {len(verdicts)} of {len(pairs)}",
                end="\r" if len(verdicts) < len(pairs) else "\n",
                file=sys.stderr,
            )
    report = report_on([pair.winner for pair in pairs], verdicts)
    return show_json(report._asdict()) if as_json else _show_report(report)


def _judged(
    client: Client, name: str, batch: "Sequence[LabelledPair]", criteria: str | None
) -> list[results.PairVerdict]:
    while True:
        try:
            return client.judge_pairs(name, [pair.fields for pair in batch], criteria)
        except ModelyardError as error:
            if error.code == "invalid_request" and "pairs" in error.message:
                message = f"In the rows at lines {batch[0].line} to {batch[-1].line}: {error.message}"
                raise ModelyardError(error.code, message, error.hint) from None
            if error.code not in _BUSY:
                raise
        time.sleep(1)


def _show_report(report: "JudgeReport") -> None:
    counts = {
        "Right with the left reply first": report.right_as_given,
        "Right with the right reply first": report.right_swapped,
        "Right in both orders": report.right_in_both,
        "Right by the mean of both orders": report.right_on_average,
        "The same verdict in both orders": report.orders_agree,
    }
    rate = report.first_position_rate
    show_table(
        [
            *((label, f"{count} of {report.pairs}") for label, count in counts.items()),
            ("Prefers the first position", "unknown" if rate is None else f"{rate:.0%} (50% is no preference)"),
            ("Unreadable verdicts", f"{report.unreadable_verdicts} of {2 * report.pairs}"),
        ]
    )
    if report.too_long:
        show(f"{counted(report.too_long, 'pair')} did not fit the judge's context, and counted as unreadable.")
