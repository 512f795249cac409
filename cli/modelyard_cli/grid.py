"""`--grid`: reading its values, submitting each combination, and saying how many engines they took."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import typer

from modelyard import Client, ModelyardError
from modelyard.client import Goal, is_settled
from modelyard.parsing.grid import Recipe, grid_error, path_of, refused_at, value_at
from modelyard.results import Record
from modelyard_cli.output import counted, print_error, say, show, show_json
from modelyard_cli.progress import failure_of, follow
from modelyard_cli.sources import changes_from

# A quote opens a string only at the start of a value, so that an apostrophe in a name is plain text.
_TOKEN = re.compile(r"""(?:^|(?<=[\[{,:]))\s*(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|.""", re.DOTALL)
_HINT = "Write --grid key=value,value, such as --grid temperature=0.7,1.0."


def grid_from(options: list[str], flags: Mapping[str, Any]) -> dict[str, list[Any]]:
    """`flags` has what the other options set."""
    grid: dict[str, list[Any]] = {}
    for option in options:
        name, _, text = (part.strip() for part in option.partition("="))
        texts, path = _split(text), path_of(name)
        if not (name and all(texts)):
            raise grid_error(f"--grid {name[:80]} has an empty {'value' if name else 'key'}.", _HINT)
        if name in grid:
            raise grid_error(f"--grid {name[:80]} is given twice.", "Put all its values in one, with commas between.")
        if _sets(flags, path):
            raise grid_error(f"{name[:80]} is set both by --grid and by another argument.", "Keep one.")
        grid[name] = [value_at(changes_from([f"{name}={one}"]), path) for one in texts]
    return grid


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth = max(0, depth + (token in ("[", "{")) - (token in ("]", "}")))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _sets(flags: Any, path: list[str]) -> bool:
    return not path or (isinstance(flags, Mapping) and path[0] in flags and _sets(flags[path[0]], path[1:]))


def submit_all(
    client: Client,
    recipes: list[Recipe],
    send: Callable[[Recipe], str],
    wait: bool | None,
    goal: Goal | None,
    as_json: bool,
) -> None:
    """Unless `wait` is given, it waits until each recipe has joined an engine."""
    rows: dict[str, dict[str, Any]] = {}
    try:
        for recipe in recipes:
            try:
                name = send(recipe)
            except ModelyardError as error:
                raise refused_at(recipe, error, list(rows), len(recipes)) from None
            rows[name] = {"submission_id": name, "values": recipe.values, "engine_id": None, "error": None}
            if not as_json:
                show(f"{name}  {recipe}")
        if wait is not False:
            _wait_for_all(client, rows, (goal or "deployed") if wait else None)
    finally:
        if as_json:
            show_json(list(rows.values()))
    if any(row["error"] for row in rows.values()):
        raise typer.Exit(1)


def _wait_for_all(client: Client, rows: dict[str, dict[str, Any]], goal: Goal | None) -> None:
    def is_over(record: Record) -> bool:
        return is_settled(record, goal or "deployed") or (not goal and record["engine_id"] is not None)

    say(f"Waiting until each {f'is {goal}' if goal else 'has an engine'}. They go on after Ctrl-C.")
    for number, (name, row) in enumerate(rows.items()):
        if not is_over(record := client.record(name)):
            say(name)
            # The logs of the others mostly repeat the first.
            record = follow(client, name, is_over, skip_logs=sys.maxsize if number else 0)
        if error := failure_of(record, goal or "deployed"):
            print_error(error.code, error.message, error.hint)
            row["error"] = {"code": error.code, "message": error.message, "hint": error.hint}
        else:
            row["engine_id"] = record["engine_id"]
    engines = {row["engine_id"] for row in rows.values()} - {None}
    failed = sum(row["error"] is not None for row in rows.values())
    say(f"{counted(len(rows), 'recipe')}, {counted(len(engines), 'engine')}" + (f", {failed} failed" if failed else ""))
