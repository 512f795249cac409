"""The evaluations commands: list, show, export, cancel and delete."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from modelyard import Client, ModelyardError
from modelyard_cli.commands.options import AsJson
from modelyard_cli.evaluating import report
from modelyard_cli.output import local_time, print_error, say, show, show_json, show_table

app = typer.Typer(help="List, show, export, cancel and delete evaluations.")

EvaluationId = Annotated[str, typer.Argument(metavar="ID", help="An evaluation's id.", show_default=False)]
_LIMIT = 100


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_(as_json=as_json)


@app.command("list")
def list_(
    status: Annotated[str | None, typer.Option(help="Only pending, running, done, failed or cancelled ones.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="At most this many.")] = _LIMIT,
    as_json: AsJson = False,
) -> None:
    """List your evaluations, newest first. An admin gets everybody's."""
    evaluations = Client().evaluations(status=status, limit=limit)
    if as_json:
        return show_json(evaluations)
    rows = [
        (
            one["evaluation_id"],
            one["status"],
            local_time(one["created"]),
            one["developer_uid"],
            one["dataset"]["name"],
            len(one["models"]),
            one["judge"]["name"] or one["judge"]["kind"],
            one["result"] and one["result"]["winner"],
        )
        for one in evaluations
    ]
    return show_table([("ID", "STATUS", "STARTED", "OWNER", "DATASET", "MODELS", "JUDGE", "WINNER"), *rows])


@app.command("show")
def show_(evaluation_id: EvaluationId, as_json: AsJson = False) -> None:
    """Show an evaluation's result, or its progress and its result so far."""
    client = Client()
    evaluation = client.evaluation(evaluation_id)
    sources, link = report.sources_of(client, evaluation, {}), report.link_of(client, evaluation)
    if as_json:
        return show_json(report.as_object(evaluation, sources, link))
    if evaluation["status"] != "done":
        show(f"{evaluation_id} is {evaluation['status']}. {report.progress_of(evaluation)}".strip())
    if error := evaluation["error"]:
        print_error(**error)
    report.show_result(evaluation, sources)
    return show(f"The replies are at {link}")


@app.command()
def export(
    evaluation_id: EvaluationId,
    file: Annotated[
        Path | None, typer.Argument(dir_okay=False, help="By default, standard output.", show_default=False)
    ] = None,
    model: Annotated[str | None, typer.Option(help="Only this candidate's pairs.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="CSV, also if FILE does not end in .csv.")] = False,
    is_all: Annotated[bool, typer.Option("--all", help="Also the pairs that have no verdict.")] = False,
) -> None:
    """Write each pair of replies with its verdict, as JSON Lines or CSV. `leaderboard --from` reads both."""
    kind: Literal["csv", "jsonl"] = "csv" if as_csv or (file and file.suffix.lower() == ".csv") else "jsonl"
    pieces = Client().export_evaluation(evaluation_id, model, format=kind, all=is_all)
    if file is None and sys.stdout.isatty():
        return show(b"".join(pieces).decode().replace("\r\n", "\n").rstrip())
    if file is None:
        sys.stdout.buffer.writelines(pieces)
        return None
    # A refusal comes with the first piece, and should leave an existing file as it is.
    first = next(pieces, b"")
    try:
        with file.open("wb") as target:
            target.write(first)
            target.writelines(pieces)
    except OSError as error:
        raise ModelyardError(
            "invalid_request", f"Cannot write {file}: {error.strerror}.", "Name another file."
        ) from None
    return say(f"The pairs are in {file}")


@app.command()
def cancel(evaluation_id: EvaluationId, as_json: AsJson = False) -> None:
    """Stop an evaluation. What it has stored is used by the next one."""
    evaluation = Client().cancel_evaluation(evaluation_id)
    return show_json(evaluation) if as_json else show(f"{evaluation_id} is {evaluation['status']}")


@app.command()
def delete(evaluation_id: EvaluationId, as_json: AsJson = False) -> None:
    """Delete an evaluation that has ended. Its replies stay until you remove its dataset."""
    deleted = Client().delete_evaluation(evaluation_id)
    return show_json(deleted) if as_json else show(f"{evaluation_id} is deleted")
