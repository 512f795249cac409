"""The resubmit command, for one submission or for many."""

from typing import Annotated, Any

import typer

from modelyard import Client, ModelyardError
from modelyard_cli.commands import options
from modelyard_cli.commands.submit import announce, wait_until_deployed
from modelyard_cli.output import print_error, say, show, show_json


def resubmit(
    submission_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Omit the id to use filters.")] = None,
    sets: options.Sets = None,
    same_revision: Annotated[
        bool, typer.Option("--same-revision", help="Use the same commit as before, or a folder's stored weights.")
    ] = False,
    send_token: options.SendToken = False,
    status: options.Status = None,
    error_code: options.ErrorCode = None,
    repo: options.Repo = None,
    since: options.Since = None,
    until: options.Until = None,
    again: Annotated[bool, typer.Option("--again", help="Include submissions resubmitted before.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be resubmitted.")] = False,
    alias: options.AliasName = None,
    replace: options.Replace = False,
    keep_previous: options.KeepPrevious = None,
    wait: options.Wait = False,
    as_json: options.AsJson = False,
) -> None:
    """Submit a model again under the next version number. Give one id, or filters to resubmit many."""
    from modelyard_cli.sources import changes_from

    filters = options.filters_of(status, error_code, repo, since, until)
    if bool(submission_id) == any(filters.values()):
        raise typer.BadParameter("give either an id or filters, such as --status failed --since 2h")
    changes = changes_from(
        sets or [],
        hf_auth_token=options.own_token(send_token),
        alias=alias,
        replace=replace or None,
        keep_previous=keep_previous,
    )
    client = Client()
    if submission_id and not dry_run:
        again_as = client.resubmit(submission_id, changes, same_revision=same_revision)
        return announce(client, again_as, wait, as_json, changes.get("alias"))
    if submission_id:
        chosen = [submission_id]
    else:
        records = client.records(limit=None, replayed=None if again else False, **filters)
        chosen = [record["submission_id"] for record in records][::-1]
    if not chosen:
        say("Nothing matches." + ("" if again else " Add --again to include submissions that were resubmitted."))
    return _replay_all(client, chosen, changes, same_revision, dry_run, wait, as_json)


def _replay_all(
    client: Client,
    chosen: list[str],
    changes: dict[str, Any],
    same_revision: bool,
    dry_run: bool,
    wait: bool,
    as_json: bool,
) -> None:
    """Resubmit each one. An error for one submission does not stop the others."""
    replays: dict[str, str | None] = {}
    failures = 0
    for old in chosen:
        try:
            replay = client.check_resubmit if dry_run else client.resubmit
            new = replays[old] = replay(old, changes, same_revision=same_revision)
        except ModelyardError as error:
            failures += 1
            print_error(error.code, f"{old}: {error.message}", error.hint)
        else:
            if not as_json:
                show(f"{old} -> {new or '(dry run)'}")
    if as_json:
        show_json(replays)
    for new in filter(None, replays.values() if wait else ()):
        try:
            wait_until_deployed(client, new)
        except ModelyardError as error:
            failures += 1
            print_error(error.code, error.message, error.hint)
    if failures:
        raise typer.Exit(1)
