"""What a file of battles may say besides who won: a share of the win, the prompt, and the replies' lengths."""

import re
from collections.abc import Mapping
from typing import NamedTuple

DETAIL_FIELDS = {
    "group": "group",
    "questionid": "question_id",
    "leftlength": "left_length",
    "rightlength": "right_length",
}
_SHARE = re.compile(r"\+?((?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?) ?(%?)")
# A length is a whole number, so a mark before exactly three digits separates thousands.
_LENGTH = re.compile(r"([1-9]\d{0,2}(?:[.,'\u2019\s]\d{3}){1,3}|\d{1,12})(?:[.,]0+)?")


class Details(NamedTuple):
    share: float
    """The left model's share of the win, from 0 to 1."""
    group: str | None = None
    extra_length: int | None = None
    """How much longer the left reply is."""


def share_of(text: str) -> float | None:
    """Reads 0.75, 0,75, 7.5E-01 and 75%."""
    if not (match := _SHARE.fullmatch(text)):
        return None
    share = float(match[1].replace(",", ".")) / (100 if match[2] else 1)
    return share if share <= 1 else None


def details_of(share: float, fields: Mapping[str, object]) -> Details:
    """These columns are optional, so what cannot be read in them does not make the battle wrong."""
    group = _text(fields.get("group")) or _text(fields.get("question_id"))
    left, right = _length(fields.get("left_length")), _length(fields.get("right_length"))
    return Details(share, group or None, None if left is None or right is None else left - right)


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()


def _length(value: object) -> int | None:
    match = None if value is None else _LENGTH.fullmatch(_text(value))
    return int(re.sub(r"\D", "", match[1])) if match else None
