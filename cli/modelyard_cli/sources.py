"""Builds a submission from command-line input: a repo, a URL, a folder or a file, with flags applied on top."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from modelyard.domain.engines.sizing import format_bytes
from modelyard.domain.submissions.submission import MAX_BYTES
from modelyard.errors import SubmissionError
from modelyard.parsing.grid import path_of
from modelyard.parsing.submissions import KWARGS, merged, read_fields, read_value, validate

_REPOS = ("model_repo", "reward_repo", "base_repo")
_DOCUMENTS = (".json", ".yaml", ".yml", ".txt")


def submission_from(source: str, changes: dict[str, Any]) -> dict[str, Any]:
    """The client validates too, so that a mistake is reported before a stack is started."""
    path = Path(source).expanduser()
    if is_document(source):
        fields, base = read_fields(read_whole(path, MAX_BYTES)), path.parent
    elif source.lower().endswith(_DOCUMENTS) and "://" not in source and not _exists(path):
        raise SubmissionError("no_such_file", f"There is no file {source}.", "Check the path.")
    else:
        fields, base = {"model_repo": source}, Path()
    for key in _REPOS:
        if isinstance(repo := fields.get(key), str):
            fields[key] = resolve_folder(repo.strip(), base)
    gate = fields.get("evaluate")
    if isinstance(gate, dict) and isinstance(dataset := gate.get("dataset"), str) and _exists(base / dataset):
        gate["dataset"] = dataset if (base / dataset).is_dir() else str(base / dataset)
    request = validate(merged(fields, changes))
    return request.model_dump(mode="json", exclude_unset=True)


def is_document(source: str) -> bool:
    path = Path(source).expanduser()
    return source == "-" or (_exists(path) and not path.is_dir())


def is_folder(source: str) -> bool:
    path = Path(source).expanduser()
    return bool(source) and _exists(path) and path.is_dir()


def resolve_folder(repo: str, base: Path) -> str:
    """A folder that exists wins over a Hub repo of the same name, as it does in transformers."""
    for folder in (base / Path(repo).expanduser(), Path(repo).expanduser()):
        if repo and _exists(folder) and folder.is_dir():
            return str(folder.resolve())
    if repo.startswith((".", "~")):
        raise SubmissionError("no_such_file", f"There is no folder {repo}.", "Check the path.")
    return repo


def changes_from(assignments: list[str], **flags: object) -> dict[str, Any]:
    """Turn `a.b=c` into nested mappings. A generation parameter needs no prefix."""
    changes: dict[str, Any] = {key: value for key, value in flags.items() if value is not None}
    changes |= {key: _value(key, changes[key]) for key in _REPOS if key in changes}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            hint = "Write --set key=value, such as --set best_of=4."
            raise SubmissionError("invalid_submission", f"--set {key[:80]} has no value.", hint)
        *parents, last = path_of(key)
        place = changes
        for parent in parents:
            if not isinstance(place.get(parent), dict):
                place[parent] = merged(place, {parent: {}})[parent]
            place = place[parent]
        place[last] = _value(last, text, typed=[*parents, last][0] == KWARGS)
    return changes


def _value(key: str, text: str, typed: bool = False) -> object:
    if key.endswith("_template") and not typed:
        # A template may start with a brace without being a mapping, and a shell passes \n as two characters.
        return text.replace("\\n", "\n")
    if key in _REPOS and not typed:
        return resolve_folder(text.strip(), Path())
    try:
        return read_value(text, typed)
    except ValueError as error:
        raise SubmissionError("invalid_submission", f"Cannot read the value of {key}: {error}.") from None


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False


def read_whole(path: Path, limit: int) -> bytes:
    """Read a file, or standard input for `-`."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.expanduser().open("rb") as file:
            data = bytearray()
            while chunk := file.read(2**20):
                data += chunk
                if len(data) > limit:
                    raise SubmissionError("too_large", f"{path} is larger than the limit of {format_bytes(limit)}.")
            return bytes(data)
    except OSError as error:
        raise SubmissionError("no_such_file", f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
