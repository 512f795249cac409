"""The wait command, whose exit status tells a script whether its submissions have made it."""

import time
from typing import Annotated

import typer

from modelyard import Client, ModelyardError
from modelyard.client import Goal, is_settled
from modelyard.domain.durations import seconds_in
from modelyard.results import Record
from modelyard_cli.commands.options import AsJson
from modelyard_cli.output import print_error, say, show_json, show_table


def wait(
    submission_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Ids or aliases.")],
    until: Annotated[
        Goal,
        typer.Option(help="A model is deployed once it takes chats, and serving once it is within the limits too."),
    ] = "serving",
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Stop waiting after this long in all, such as 30m.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Wait until submissions are serving. Exits with status 1 if any fails, is rejected or takes too long."""
    from modelyard_cli.progress import follow

    seconds = float("inf") if timeout is None else seconds_in(timeout)
    if seconds is None:
        raise typer.BadParameter(f"{timeout!r} is not a duration such as 90s, 30m or 2h.", param_hint="--timeout")
    client, deadline = Client(), time.monotonic() + seconds
    # All are read first, so that a mistyped id does not fail only after the others have been waited for.
    records = {record["submission_id"]: record for record in map(client.record, submission_ids)}

    def is_over(record: Record) -> bool:
        return is_settled(record, until) or time.monotonic() > deadline

    # One that was ready may have ended while the others were waited for, so only the last reading counts.
    while not all(map(is_over, records.values())):
        for name, record in records.items():
            if not is_over(record):
                say(name)
                follow(client, name, is_over)
        records = {name: client.record(name) for name in records}
    errors = [error for record in records.values() if (error := _error_of(record, until, timeout))]
    if as_json:
        show_json(records)
    else:
        show_table(
            (name, one["stage" if one["status"] in ("pending", "deployed") else "status"])
            for name, one in records.items()
        )
    for error in errors:
        print_error(error.code, error.message, error.hint)
    if errors:
        raise typer.Exit(1)


def _error_of(record: Record, goal: Goal, timeout: str | None) -> ModelyardError | None:
    from modelyard_cli.progress import failure_of

    if is_settled(record, goal):
        return failure_of(record, goal)
    message = f"{record['submission_id']} is still {record['stage']} after {timeout}."
    return ModelyardError("wait_timeout", message, "It goes on. Wait again, or tear it down.")
