"""Reads a model's small files, with size limits and in any common text encoding."""

import json
from typing import Any

from modelyard.domain.engines.sizing import MIB, format_bytes
from modelyard.errors import SubmissionError
from modelyard.parsing.text import decode
from modelyard_uploader.sources.files import File, verified_chunks

MAX_DOCUMENT = 128 * MIB
MAX_CONFIG = 16 * MIB
MAX_NESTING = 64
_LFS_POINTER = b"version https://git-lfs"


def read_bytes(file: File, limit: int = MAX_DOCUMENT) -> bytes:
    if file.size > limit:
        message = f"{file.name} has {format_bytes(file.size)}; the limit is {format_bytes(limit)}."
        raise SubmissionError("file_too_large", message, "Check that the right file was saved under this name.")
    content = b"".join(verified_chunks(file))
    refuse_lfs_pointer(file, content)
    return content


def read_text(file: File, limit: int = MAX_DOCUMENT) -> str:
    try:
        return decode(read_bytes(file, limit))
    except ValueError as error:
        raise _invalid(file, f"is not text: {error}") from None


def read_json(file: File, limit: int = MAX_CONFIG) -> dict[str, Any]:
    text = read_text(file, limit)
    try:
        document = json.loads(text)
    except RecursionError:
        raise _invalid(file, f"is nested more than {MAX_NESTING} deep") from None
    except ValueError as error:
        raise _invalid(file, f"is not JSON: {error}" if text.strip() else "is empty") from None
    if not isinstance(document, dict):
        raise _invalid(file, "should hold a JSON object")
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        inner = (value for outer in level for value in (outer.values() if isinstance(outer, dict) else outer))
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise _invalid(file, f"is nested more than {MAX_NESTING} deep")
    return document


def dump_json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def refuse_lfs_pointer(file: File, beginning: bytes) -> None:
    if beginning.startswith(_LFS_POINTER):
        message = f"{file.name} is a Git LFS pointer of {file.size} bytes, not the file itself."
        raise SubmissionError("lfs_pointer", message, "Run `git lfs pull` in the clone, then submit the real files.")


def _invalid(file: File, what: str) -> SubmissionError:
    return SubmissionError("invalid_file", f"{file.name} {what}.", "Correct the file, or save the model again.")
