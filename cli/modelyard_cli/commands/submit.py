"""The submit command."""

from typing import Annotated, Any

import typer

from modelyard import Client
from modelyard.client import Goal
from modelyard_cli.commands.datasets import with_stored_dataset
from modelyard_cli.commands.options import (
    AdapterMode,
    AliasName,
    AsJson,
    BaseRepo,
    Calibration,
    Dedicated,
    Evaluate,
    Fidelity,
    FormatterName,
    GateCriteria,
    GateJudge,
    Grid,
    KeepPrevious,
    Margin,
    Name,
    Preset,
    Quantization,
    Replace,
    Require,
    Revision,
    SendToken,
    Sets,
    Source,
    Tags,
    Wait,
    WaitUntil,
    gate_of,
    own_token,
    tags_of,
    wait_for,
)
from modelyard_cli.waiting import announce


def submit(
    source: Source,
    revision: Revision = None,
    name: Name = None,
    tags: Tags = None,
    quantization: Quantization = None,
    calibration: Calibration = None,
    formatter: FormatterName = None,
    preset: Preset = None,
    dedicated: Dedicated = None,
    adapter_mode: AdapterMode = None,
    base_repo: BaseRepo = None,
    fidelity: Fidelity = None,
    sets: Sets = None,
    grid: Grid = None,
    send_token: SendToken = False,
    alias: AliasName = None,
    replace: Replace = False,
    keep_previous: KeepPrevious = None,
    evaluate: Evaluate = None,
    require: Require = None,
    margin: Margin = None,
    judge: GateJudge = None,
    criteria: GateCriteria = None,
    idempotency_key: Annotated[
        str | None, typer.Option(help="Any text. A retry with the same key does not create a second submission.")
    ] = None,
    wait: Wait = None,
    until: WaitUntil = None,
    as_json: AsJson = False,
) -> None:
    """Submit a model to a running stack, and print its id."""
    from modelyard_cli.sources import changes_from, submission_from

    wait = wait_for(wait, until)
    changes = changes_from(
        sets or [],
        hf_auth_token=own_token(send_token),
        revision=revision,
        model_name=name,
        tags=tags_of(tags),
        quantization_mode=quantization,
        calibration=calibration,
        formatter=formatter,
        preset=preset,
        dedicated=dedicated,
        adapter_mode=adapter_mode,
        base_repo=base_repo,
        fidelity=fidelity,
        alias=alias,
        replace=replace or None,
        keep_previous=keep_previous,
        evaluate=gate_of(evaluate, require, margin, judge, criteria),
    )
    if grid:
        return _submit_grid(source, changes, grid, idempotency_key, wait, until, as_json)
    submission, client = submission_from(source, changes), Client()
    submission_id = client.submit(with_stored_dataset(client, submission), idempotency_key=idempotency_key)
    return announce(client, submission_id, wait, until, as_json, submission)


def _submit_grid(
    source: str,
    changes: dict[str, Any],
    grid: list[str],
    key: str | None,
    wait: bool | None,
    goal: Goal | None,
    as_json: bool,
) -> None:
    from modelyard.parsing.grid import Recipe, recipes_of
    from modelyard_cli.grid import grid_from, submit_all
    from modelyard_cli.sources import is_document, submission_from

    # Like a flag, a grid goes on top of a file.
    values = grid_from(grid, changes if is_document(source) else changes | {"model_repo": source})
    submission = submission_from(source, changes)
    recipes, client = recipes_of(submission, values), Client()
    submission = with_stored_dataset(client, submission)

    def send(recipe: Recipe) -> str:
        return client.submit(recipe.on_top_of(submission), idempotency_key=recipe.idempotency_key(key))

    submit_all(client, recipes, send, wait, goal, as_json)
