"""Battles from bytes: JSON, JSON Lines, or CSV as a spreadsheet saves it."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from modelyard.domain.arena.battles import MAX_NAME, Battle, Winner
from modelyard.errors import SubmissionError
from modelyard.parsing.battle_details import DETAIL_FIELDS, Details, details_of, share_of
from modelyard.parsing.text import decode

_HINT = "Give each battle as left, right and winner (left, right or tie); docs/how-to/arena.md has the formats."
_FIELDS = {"battleid": "battle_id", "left": "left", "right": "right", "winner": "winner"}
# As public arenas write them.
_OTHER_FIELDS = {"modela": "left", "modelb": "right"}
_WINNERS: dict[str, Winner] = {"left": "left", "right": "right", "tie": "tie"}
_OTHER_WINNERS: dict[str, Winner] = {
    "draw": "tie",
    "model_a": "left",
    "model_b": "right",
    "tie (bothbad)": "tie",
}
_SHARES = {"left": 1.0, "right": 0.0, "tie": 0.5}
_LINES_BEFORE_HEADER = 20
# Not a title in brackets.
_LIKE_JSON = re.compile(r'\s*(\{|\[\s*([\[\]{"]|$|(null|true|false|-?[\d.]+)\s*[,\]]))')
_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d\d")
_CONTROL = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


class BattleRow(NamedTuple):
    number: int
    """Its line, or its place in a JSON array."""
    battle_id: str | None
    battle: Battle | None
    problem: str | None = None
    details: Details | None = None


def read_battles(data: bytes, *, with_details: bool = False) -> Iterator[BattleRow]:
    """A row that is wrong says why, and the others are still read. Raises if the file as a whole cannot be.

    The arena stores only whole results, so a share is a winner only `with_details`.
    """
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise _unreadable("it is a workbook; save the sheet as CSV")
    try:
        text = decode(data)
    except ValueError as error:
        raise _unreadable(str(error)) from None
    for number, fields in _json(text) if _LIKE_JSON.match(text) else _csv(text):
        if isinstance(fields, str):
            yield BattleRow(number, None, None, fields)
        else:
            yield row_of(number, fields, with_details=with_details)


def row_of(number: int, fields: Mapping[str, object], *, with_details: bool = False) -> BattleRow:
    battle_id = None
    try:
        if fields.get("battle_id") not in (None, ""):
            battle_id = _name(fields, "battle_id")
            if _ROUNDED_ID.fullmatch(battle_id):
                raise ValueError(f"a spreadsheet has rounded battle_id to {battle_id}; format that column as text")
        left, right = _name(fields, "left"), _name(fields, "right")
        said = repr(given) if isinstance(given := fields.get("winner"), float) else _name(fields, "winner")
        if left == right:
            raise ValueError(f"left and right are both {left!r}")
        named: Winner | None = "left" if said == left else "right" if said == right else None
        winner = _WINNERS.get(said.lower()) or named or _OTHER_WINNERS.get(said.lower())
        share = _SHARES[winner] if winner else share_of(said) if with_details else None
        if share is None:
            allowed = "left, right, tie, a share from 0 to 1" if with_details else "left, right, tie"
            raise ValueError(f"winner is {said!r}, which is not {allowed} or one of the two models")
    except ValueError as error:
        return BattleRow(number, battle_id, None, f"{error}.")
    battle = Battle(left, right, "left" if share > 0.5 else "right" if share < 0.5 else "tie")
    return BattleRow(number, battle_id, battle, None, details_of(share, fields) if with_details else None)


def _name(fields: Mapping[str, object], key: str) -> str:
    value = fields.get(key)
    if not isinstance(value, str):
        if value is not None and type(value) is not int:
            raise ValueError(f"{key} should be text")
        value = "" if value is None else str(value)
    if not value.isascii():
        # What looks the same is the same model.
        value = unicodedata.normalize("NFC", value).replace("\u00a0", " ").replace("\u200b", "")
    if not (name := value.strip()):
        raise ValueError(f"{key} is missing")
    if len(name) > MAX_NAME or _CONTROL.search(name):
        raise ValueError(f"{key} should be one line of at most {MAX_NAME} characters, and no control codes")
    return name


@lru_cache(maxsize=1)
def _field_names(headings: tuple[str, ...]) -> list[str | None]:
    plain = [re.sub(r"[\W_]+", "", heading.lower()) for heading in headings]
    known = _FIELDS if "left" in plain else _FIELDS | _OTHER_FIELDS
    return [known.get(heading) or DETAIL_FIELDS.get(heading) for heading in plain]


def _json(text: str) -> Iterator[tuple[int, Mapping[str, object] | str]]:
    def fields(value: object) -> Mapping[str, object] | str:
        if not isinstance(value, dict):
            return "it should be a JSON object."
        found = {name: part for name, part in zip(_field_names(tuple(value)), value.values(), strict=True) if name}
        return found | value if value.keys() >= {"left", "right", "winner", "battle_id"} else found

    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if not (lines[0][1].lstrip().startswith("{") and any(line.rstrip().endswith("}") for _, line in lines[:2])):
            raise _unreadable(_json_fault(error)) from None
        for number, line in lines:
            try:
                yield number, fields(json.loads(line))
            except (ValueError, RecursionError) as fault:
                yield number, f"it is not JSON: {getattr(fault, 'msg', None) or _json_fault(fault)}."
    else:
        if isinstance(whole, dict):
            whole = whole["battles"] if isinstance(whole.get("battles"), list) else [whole]
        yield from enumerate(map(fields, whole), 1)


def _json_fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg} at line {error.lineno}, column {error.colno}"
    return "it is nested too deep" if isinstance(error, RecursionError) else "it holds a number that is too long"


def _csv(text: str) -> Iterator[tuple[int, Mapping[str, object] | str]]:
    # A column that we do not read may hold a whole conversation.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    file = io.StringIO(text)
    skipped, delimiter, names = _header(file)
    rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                yield number, f"it has {len(cells)} cells and the header {len(names)}; a name may lack its quotes."
            elif "".join(cells).strip():
                fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
                # Files that were joined repeat their header.
                if fields.get("winner", "").lower() != "winner" or _field_names(tuple(cells)) != names:
                    yield number, fields
            number = skipped + rows.line_num + 1
    except csv.Error as error:
        raise _unreadable(f"the row at line {number} has a quote out of place ({error})") from None


def _header(file: io.StringIO) -> tuple[int, str, list[str | None]]:
    """The first line that names the columns, with whichever separator makes it do so. Titles may come before it."""
    for number, line in enumerate(islice(iter(file.readline, ""), _LINES_BEFORE_HEADER), 1):
        for delimiter in ",;\t|":
            names = _field_names(tuple(next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))))
            if {"left", "right", "winner"} <= set(names):
                if twice := next((name for name in _FIELDS.values() if names.count(name) > 1), None):
                    raise _unreadable(f"line {number} has the column {twice} twice")
                return number, delimiter, names
    raise _unreadable(f"none of its first {_LINES_BEFORE_HEADER} lines names the columns left, right and winner")


def _unreadable(cause: str) -> SubmissionError:
    return SubmissionError("unreadable_battles", f"Cannot read the battles: {cause}.", _HINT)
