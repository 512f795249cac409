"""The resubmit command, for one submission or for many."""

from typing import Annotated, Any, get_args

import typer

from modelyard import Client, ModelyardError
from modelyard.client import Goal
from modelyard_cli.commands import options
from modelyard_cli.commands.datasets import with_stored_dataset
from modelyard_cli.output import print_error, say, show, show_json
from modelyard_cli.waiting import announce, wait_until


def resubmit(
    submission_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Omit the id to use filters.")] = None,
    tags: options.Tags = None,
    sets: options.Sets = None,
    grid: options.Grid = None,
    calibration: options.Calibration = None,
    preset: options.Preset = None,
    dedicated: options.Dedicated = None,
    fidelity: options.Fidelity = None,
    adapter_mode: options.AdapterMode = None,
    base_repo: options.BaseRepo = None,
    same_revision: Annotated[
        bool, typer.Option("--same-revision", help="Use the same commit as before, or a folder's stored weights.")
    ] = False,
    send_token: options.SendToken = False,
    status: options.Status = None,
    error_code: options.ErrorCode = None,
    repo: options.Repo = None,
    tagged: options.Tagged = None,
    since: options.Since = None,
    until: Annotated[
        list[str] | None,
        typer.Option(
            help="`deployed` or `serving`: wait for that, as `submit` does. "
            "A time (2026-03-01T14:00) or an age (2h): only if submitted before it. You can give one of each."
        ),
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Include submissions resubmitted before.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be resubmitted.")] = False,
    alias: options.AliasName = None,
    replace: options.Replace = False,
    keep_previous: options.KeepPrevious = None,
    evaluate: options.Evaluate = None,
    require: options.Require = None,
    margin: options.Margin = None,
    judge: options.GateJudge = None,
    criteria: options.GateCriteria = None,
    wait: options.Wait = None,
    as_json: options.AsJson = False,
) -> None:
    """Submit a model again under the next version number. Give one id, or filters to resubmit many."""
    from modelyard_cli.sources import changes_from

    goal, before = _goal_and_time(until or [])
    wait = options.wait_for(wait, goal)
    filters = options.filters_of(status, error_code, repo, since, before, tagged)
    if bool(submission_id) == any(filters.values()):
        raise typer.BadParameter("give either an id or filters, such as --status failed --since 2h")
    changes = changes_from(
        sets or [],
        hf_auth_token=options.own_token(send_token),
        tags=options.tags_of(tags),
        calibration=calibration,
        preset=preset,
        dedicated=dedicated,
        fidelity=fidelity,
        adapter_mode=adapter_mode,
        base_repo=base_repo,
        alias=alias,
        replace=replace or None,
        keep_previous=keep_previous,
        evaluate=options.gate_of(evaluate, require, margin, judge, criteria),
    )
    if changes.get("evaluate") and not submission_id:
        raise typer.BadParameter("--evaluate needs one id, and does not work with filters")
    if grid and (dry_run or not submission_id):
        raise typer.BadParameter("--grid needs one id, and does not work with filters or --dry-run")
    client = Client()
    changes = changes if dry_run else with_stored_dataset(client, changes)
    if grid and submission_id:
        return _resubmit_grid(submission_id, changes, grid, same_revision, wait, goal, as_json)
    if submission_id and not dry_run:
        again_as = client.resubmit(submission_id, changes, same_revision=same_revision)
        return announce(client, again_as, wait, goal, as_json, changes)
    if submission_id:
        chosen = [submission_id]
    else:
        records = client.records(limit=None, replayed=None if again else False, **filters)
        # A gateway from before tags ignores the filter, and lists everything.
        records = (record for record in records if not tagged or record.get("tags"))
        chosen = [record["submission_id"] for record in records if not record.get("twin_of")][::-1]
    if not chosen:
        say("Nothing matches." + ("" if again else " Add --again to include submissions that were resubmitted."))
    return _replay_all(client, chosen, changes, same_revision, dry_run, (goal or "deployed") if wait else None, as_json)


def _goal_and_time(values: list[str]) -> tuple[Goal | None, str | None]:
    goals: tuple[Goal, ...] = get_args(Goal)
    named = [goal for value in values for goal in goals if goal == value]
    times = [value for value in values if value not in goals]
    return named[-1] if named else None, times[-1] if times else None


def _resubmit_grid(
    submission_id: str,
    changes: dict[str, Any],
    grid: list[str],
    same_revision: bool,
    wait: bool | None,
    goal: Goal | None,
    as_json: bool,
) -> None:
    from modelyard.parsing.grid import recipes_of, refused_at
    from modelyard.parsing.submissions import merged
    from modelyard_cli.grid import grid_from, submit_all

    # Only the gateway has the earlier fields, so any repo stands in for them here.
    recipes, client = recipes_of(merged({"model_repo": "any"}, changes), grid_from(grid, changes)), Client()
    for recipe in recipes:
        try:
            client.check_resubmit(submission_id, recipe.on_top_of(changes), same_revision=same_revision)
        except ModelyardError as error:
            raise refused_at(recipe, error, [], len(recipes)) from None
    submit_all(
        client,
        recipes,
        lambda recipe: client.resubmit(submission_id, recipe.on_top_of(changes), same_revision=same_revision),
        wait,
        goal,
        as_json,
    )


def _replay_all(
    client: Client,
    chosen: list[str],
    changes: dict[str, Any],
    same_revision: bool,
    dry_run: bool,
    goal: Goal | None,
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
    for new in filter(None, replays.values()):
        try:
            if goal:
                wait_until(client, new, goal)
        except ModelyardError as error:
            failures += 1
            print_error(error.code, error.message, error.hint)
    if failures:
        raise typer.Exit(1)
