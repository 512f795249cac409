"""The import command, which loads records from the old system."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from modelyard import Client, ModelyardError
from modelyard_cli.commands.options import AsJson
from modelyard_cli.output import print_error, say, show, show_json

_MAX_FILE = 2**28
_LIST = re.compile(r"\s*(?:(?:```|//).*\n\s*)?\[")
_RECORDS = (".txt", ".json", ".yaml", ".yml")
_RECORD_ERRORS = ("invalid_submission", "unreadable_submission", "too_large", "id_taken", "no_such_file")


def import_(
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...", help="Files with one record or a JSON list of records, or folders of such files."
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Import the old system's records as history, with their own ids and the status torndown. Nothing is deployed."""
    client, reports, failures = Client(), [], 0
    files = [file for source in sources for file in _files(source)]
    for label, record in (found for file in files for found in _records(file)):
        try:
            if isinstance(record, ModelyardError):
                raise record
            reports.append(report := client.import_record(record))
        except ModelyardError as error:
            if error.code not in _RECORD_ERRORS:
                raise
            failures += 1
            print_error(error.code, f"{label}: {error.message}", error.hint)
            continue
        if report["ignored"]:
            say(f"{label}: these fields are ignored: {', '.join(report['ignored'])}")
        if not as_json:
            show(f"{report['submission_id']} is {'imported' if report['imported'] else 'there already'}")
    if as_json:
        show_json(reports)
    if failures:
        raise typer.Exit(1)


def _files(source: Path) -> list[Path]:
    if not (source.exists() or str(source) == "-"):
        raise ModelyardError("no_such_file", f"There is no file {source}.", "Check the path.")
    if not source.is_dir():
        return [source]
    files = [file for file in sorted(source.iterdir()) if file.suffix.lower() in _RECORDS and file.name[0] != "."]
    if not files:
        raise ModelyardError("no_such_file", f"{source} has no {', '.join(_RECORDS)} file.", "Check the path.")
    return files


def _records(file: Path) -> Iterator[tuple[str, dict[str, Any] | bytes | ModelyardError]]:
    """The file's records: a single one, a JSON list, or the old `/leaderboard` format, `{id: record}`."""
    from modelyard.parsing.text import decode, unfenced
    from modelyard_cli.sources import read_whole

    data, many = read_whole(file, _MAX_FILE), None
    try:
        many = json.loads(unfenced(decode(data)))
    except json.JSONDecodeError as error:
        # The gateway reads single records, so its error would not explain a broken list.
        if _LIST.match(error.doc[:1000]):
            hint = "Fix the JSON at that position."
            yield str(file), ModelyardError("unreadable_submission", f"The list is not JSON: {error}.", hint)
            return
    except (ValueError, RecursionError):
        pass
    if isinstance(many, dict) and many and all(isinstance(one, dict) for one in many.values()):
        yield from ((f"{file}, {name}", {"submission_id": name} | one) for name, one in many.items())
    elif isinstance(many, list) and many:
        yield from ((f"{file}, record {number}", json.dumps(one).encode()) for number, one in enumerate(many, 1))
    else:
        yield str(file), data
