"""Terminal output. Results go to standard output, and everything else to standard error."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from modelyard.results import LogLine

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: object) -> str:
    """Escape control characters, so that a model's reply or a log line cannot control the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", str(text))


def say(text: object) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def show(text: object) -> None:
    print(plain(text), flush=True)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def print_error(code: str, message: str, hint: str) -> None:
    say(f"Error ({code}): {message}")
    if hint:
        say(f"Hint: {hint}")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def local_time(timestamp: str, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime(pattern)


def log_line(line: LogLine) -> str:
    return f"{local_time(line['timestamp'])} {line['level']:<7} {line['entry']}"


def show_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[plain("" if cell is None else cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def show_record(record: Mapping[str, Any]) -> None:
    """Print one `key: value` per line, in a form that `modelyard submit` can read. Null fields are left out."""
    for key, value in record.items():
        if value is None or key in ("logs", "events"):
            continue
        if key == "stress":
            rounded = {name: round(seconds, 3) for name, seconds in value["percentiles"].items()}
            value = value | {"percentiles": rounded, "mean": round(value["mean"], 3)}
        if key in ("engine_seconds", "gpu_seconds"):
            value = round(value, 1)
        if key == "formatter" and record.get("prompt_format") == "chat_template":
            # The record's five templates only approximate the model's own.
            value = "auto"
        if isinstance(value, dict) and key != "chat_template_kwargs":
            value = {name: part for name, part in value.items() if name != "schema_version" and part is not None}
        needs_quotes = isinstance(value, str) and re.search(r"^[\s\[{'\"#&*!|>]|\s#|^(~|null|None)$", value)
        show(f"{key}: {value!r}" if needs_quotes else f"{key}: {value}")
