"""The commands that read submissions: status, list, logs, events and flagged."""

import json
from typing import Annotated

import typer

from modelyard import Client
from modelyard_cli.commands import options
from modelyard_cli.commands.options import AsJson, Id
from modelyard_cli.labels import show_labelled
from modelyard_cli.output import local_time, log_line, print_error, say, show, show_json, show_record, show_table


def status(submission_id: Id, as_json: AsJson = False) -> None:
    """Print a submission's record: its status, its settings and its measurements."""
    record = Client().record(submission_id)
    if as_json:
        return show_json(record)
    show_record(record)
    if error := record["error"]:
        say("")
        print_error(error["code"], error["message"], error["hint"])
    return None


def list_(
    status: options.Status = None,
    error_code: options.ErrorCode = None,
    repo: options.Repo = None,
    base_repo: Annotated[str | None, typer.Option(help="Only adapters of this base model.")] = None,
    tags: options.TagFilters = None,
    since: options.Since = None,
    until: options.Until = None,
    developer: Annotated[str | None, typer.Option(help="Only submissions of this developer_uid.")] = None,
    search: Annotated[
        str | None, typer.Option(help="Words to find in the id, repo, name, owner or tags, or a Hub URL.")
    ] = None,
    everyones: Annotated[bool, typer.Option("--all", help="Include other developers' submissions.")] = False,
    limit: Annotated[int, typer.Option(min=0, help="Show at most this many submissions; 0 shows all.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List submissions, newest first."""
    filters = options.filters_of(status, error_code, repo, since, until, tags)
    filters |= {"developer_uid": developer, "search": search, "base_repo": base_repo and options.repo_filter(base_repo)}
    records = list(Client().records(limit=limit + 1 if limit else None, everyones=everyones or None, **filters))
    if limit and len(records) > limit:
        del records[limit:]
        say(f"These are the newest {limit}; --limit 0 lists all.")
    if as_json:
        return show_json({record["submission_id"]: record for record in records})
    rows = [
        (
            record["submission_id"],
            record["status"],
            record["stage"] + " (asleep)" * (record.get("engine_state") == "asleep"),
            local_time(record["timestamp"]),
            record["developer_uid"],
            record["model_repo"],
            record["error"] and record["error"]["code"],
        )
        for record in records
    ]
    titles = ("ID", "STATUS", "STAGE", "SUBMITTED", "OWNER", "REPO", "ERROR")
    return show_labelled([titles, *rows], records, without=["model_repo"])


def logs(
    submission_id: Id,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the model is serving or has stopped.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, or JSON Lines with --follow.")] = False,
) -> None:
    """Print a submission's log."""
    for record in Client().watch(submission_id) if follow else [Client().record(submission_id)]:
        if as_json and not follow:
            show_json(record["logs"])
            break
        for line in record["logs"]:
            show(json.dumps(line) if as_json else log_line(line))
        if record["stage"] in ("serving", "stopped"):
            break


def events(submission_id: Id, as_json: AsJson = False) -> None:
    """Print a submission's events, oldest first."""
    found = Client().events(submission_id)
    if as_json:
        return show_json(found)
    return show_table(
        (local_time(one["timestamp"]), one["event"], json.dumps(one["body"], ensure_ascii=False)) for one in found
    )


def flagged(submission_id: Id, as_json: AsJson = False) -> None:
    """Print the replies that lowered a submission's family-friendly score."""
    client = Client()
    found = client.flagged(submission_id)
    if as_json:
        return show_json(found)
    for one in found:
        show(f"> {one['message']}\n{one['reply']}\n(unsafe with probability {one['unsafe']:.2f})\n")
    if not found:
        has_score = client.record(submission_id)["family_friendly_score"] is not None
        say("No reply was flagged." if has_score else "The submission has no family-friendly score.")
    return None
