"""The rows of a dataset's file, each with its line: JSON, JSON Lines, a table, or a prompt on each line."""

import csv
import json
import re
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from modelyard.domain.evaluations.dataset import MAX_BYTES
from modelyard.errors import SubmissionError
from modelyard.parsing.chats import unique_keys
from modelyard.parsing.datasets.shapes import CONVERSATION_KEYS, PROMPT_KEYS, TEXT_KEYS, is_message, plain_key
from modelyard.parsing.text import decode, unfenced

HINT = "docs/reference/datasets.md has the formats."
SAMPLE_HINT = "Add a random sample of its rows."
_LINES_BEFORE_HEADER = 20
_DELIMITERS = ",;\t|"
_OTHER_FORMATS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "it is a workbook or an archive; save it as CSV or JSON Lines",
    (b"PAR1", b"ARROW1"): "it is Parquet or Arrow; save it as JSON Lines",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"): "it is compressed; unpack it first",
    (b"version https://git-lfs",): "it is only a pointer to a file in Git LFS; fetch that with `git lfs pull`",
}
# Not a title in brackets, or a prompt that starts with a {placeholder}.
_LIKE_JSON = re.compile(r"""\s*(\{\s*(["'}]|$)|\[\s*([\[\]{"]|$))""")
_SPACE = re.compile(r"\s*")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_HEADING = re.compile(r"[^?!]{0,40}")
_WRAPPER = re.compile(r'\{\s*"(data|rows|examples|items|records|train|test|prompts|questions|instances)"\s*:\s*(?=\[)')
_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


class Row(NamedTuple):
    line: int
    """Where it starts."""
    value: Any
    problem: str | None = None


def read_rows(data: bytes, filename: str = "", also: tuple[str, ...] = ()) -> tuple[str, Iterator[Row]]:
    """What the file was taken for, and its rows. Raises if it cannot be read as a whole.

    Of a table, only the columns of conversations are read, and those named in `also`.
    """
    if cause := next((cause for starts, cause in _OTHER_FORMATS.items() if data.startswith(starts)), None):
        raise unreadable(cause)
    try:
        text = unfenced(decode(data))
    except ValueError as error:
        raise unreadable(str(error)) from None
    suffix = PurePosixPath(filename.lower()).suffix
    if suffix in (".json", ".jsonl", ".ndjson") or _LIKE_JSON.match(text):
        return "JSON", _json(text)
    # A column that we do not read may be long.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    is_table = suffix in (".csv", ".tsv")
    if header := _header(text, is_table, also, is_text=suffix == ".txt"):
        return f"a table with the columns {', '.join(filter(None, header.names))}", _table(text, header)
    if is_table or (suffix != ".txt" and re.match(r"\s*\w+([,;\t|]\w+)+\n", text)):
        names = f"{', '.join(PROMPT_KEYS[:-1])} or {PROMPT_KEYS[-1]}"
        raise unreadable(f"none of its first {_LINES_BEFORE_HEADER} lines is a header with a column named {names}")
    lines = enumerate(_lines(text), 1)
    return "text with a prompt on each line", (Row(number, line.strip()) for number, line in lines if line.strip())


def unreadable(cause: str) -> SubmissionError:
    return SubmissionError("unreadable_dataset", f"Cannot read the dataset: {cause}.", HINT)


def file_too_large() -> SubmissionError:
    return SubmissionError("too_large", f"A dataset's file may have {MAX_BYTES // 2**20} MiB.", SAMPLE_HINT)


def _lines(text: str) -> Iterator[str]:
    """Only at line feeds, and without a second copy of the text."""
    return (match[0] for match in _LINE.finditer(text))


class _JsonReader:
    """Reads one row at a time, to know its line and to hold only one in memory."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._line, self._counted = 1, 0

    def skip(self, position: int) -> int:
        match = _SPACE.match(self._text, position)
        return match.end() if match else position

    def line_at(self, position: int) -> int:
        self._line += self._text.count("\n", self._counted, position)
        self._counted = position
        return self._line

    def value(self, position: int) -> tuple[Any, int]:
        """Raises for the file as a whole, since after a fault nobody knows where the next row starts."""
        try:
            return _DECODER.raw_decode(self._text, position)
        except json.JSONDecodeError as error:
            raise unreadable(f"it is not JSON. {error.msg}: line {error.lineno}, column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise unreadable(f"in the row at line {self.line_at(position)}, {_fault(error)}") from None

    def array(self, position: int) -> Generator[Row, None, int]:
        position = self.skip(position + 1)
        while not self._text.startswith("]", position):
            value, end = self.value(position)
            yield Row(self.line_at(position), value)
            position = self.skip(end)
            if self._text.startswith(",", position):
                position = self.skip(position + 1)
            elif not self._text.startswith("]", position):
                raise unreadable(f"it is not JSON. A comma or ] is missing at line {self.line_at(position)}")
        return position + 1

    def documents(self) -> Iterator[Row]:
        """One or several, as when files were joined. A list holds rows, unless it is a list of messages."""
        text, position = self._text, self.skip(0)
        while position < len(text):
            if wrapper := _WRAPPER.match(text, position):
                position = self.skip((yield from self.array(wrapper.end())))
                if not text.startswith("}", position):
                    raise unreadable(f"at line {self.line_at(position)}, its list of rows should be its only key")
                position += 1
            elif text[position] == "[" and not self._holds_messages(position):
                position = yield from self.array(position)
            else:
                value, end = self.value(position)
                yield Row(self.line_at(position), value)
                position = end
            position = self.skip(position)

    def _holds_messages(self, position: int) -> bool:
        first = self.skip(position + 1)
        return self._text.startswith("{", first) and is_message(self.value(first)[0])


def _json(text: str) -> Iterator[Row]:
    # The first row of JSON Lines may be the broken one.
    first = list(islice((line for line in _lines(text) if not line.isspace()), 3))
    is_lines = len(first) > 1 and first[0].strip() not in ("[", "{") and any(map(_is_a_whole_row, first[:2]))
    if not is_lines or _WRAPPER.match(first[0].lstrip()) or _starts_a_list_of_rows(first[0]):
        yield from _JsonReader(text).documents()
        return
    for number, line in enumerate(_lines(text), 1):
        try:
            if not line.isspace():
                # Files that were joined have a byte order mark in the middle.
                yield Row(number, _DECODER.decode(line.lstrip("\ufeff")))
        except (ValueError, RecursionError) as error:
            yield Row(number, None, _fault(error))


def _is_a_whole_row(line: str) -> bool:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return not (line[0].isspace() and is_message(value))


def _starts_a_list_of_rows(line: str) -> bool:
    return line.lstrip().startswith("[") and not line.rstrip().endswith("]")


def _fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON. {error.msg}: column {error.pos + 1}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error).partition(";")[0]


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str | None]
    """None for a column that is not read."""


def _header(text: str, is_table: bool, also: tuple[str, ...], *, is_text: bool) -> _Header | None:
    """The first line that names a column of prompts, with whichever separator makes it do so. Titles may precede it."""
    lines = list(islice(_lines(text), _LINES_BEFORE_HEADER))
    for number, line in enumerate(lines, 1):
        is_first = not "".join(lines[: number - 1]).strip()
        # A spreadsheet saves a table as .txt with tabs.
        for delimiter in sorted("\t" if is_text else _DELIMITERS, key=line.count, reverse=True):
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            names = [
                key if (key := plain_key(cell)) in TEXT_KEYS + CONVERSATION_KEYS + also else None for cell in cells
            ]
            if set(names).isdisjoint(PROMPT_KEYS + CONVERSATION_KEYS):
                continue
            if is_table or (all(map(_HEADING.fullmatch, cells)) and (is_first or len(cells) > 1)):
                if twice := next((name for name in names if name and names.count(name) > 1), None):
                    raise unreadable(f"line {number} has the column {twice} twice")
                if is_text and len(cells) == 1:
                    continue
                return _Header(number, delimiter, names)
    return None


def _table(text: str, header: _Header) -> Iterator[Row]:
    names, number = header.names, header.line + 1
    lines = islice(_lines(text), header.line, None)
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in rows:
            fields = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name}
            if any(cell.strip() for cell in cells[len(names) :]):
                problem = f"it has {len(cells)} cells and the header {len(names)}; a prompt may lack its quotes"
                yield Row(number, None, problem)
            # Files that were joined repeat their header.
            elif "".join(cells).strip() and not (
                fields and all(plain_key(fields[name][:50]) == name for name in fields)
            ):
                yield _with_json_cells(number, fields)
            number = header.line + rows.line_num + 1
    except csv.Error as error:
        raise unreadable(f"the row at line {number} has a quote out of place ({error})") from None


def _with_json_cells(line: int, fields: dict[str, Any]) -> Row:
    for name in CONVERSATION_KEYS:
        try:
            if fields.get(name):
                fields[name] = _DECODER.decode(fields[name])
        except (ValueError, RecursionError) as error:
            return Row(line, None, f"in its cell for {name}, {_fault(error)}")
    return Row(line, fields)
