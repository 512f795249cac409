"""Tool calls, and how they are read from the text between a model's marks."""

import json
import re
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

_BETWEEN_CALLS = re.compile(r"[\s\[\],;]*")
_DECODER = json.JSONDecoder(strict=False)


class Call(NamedTuple):
    id: str
    name: str
    arguments: str
    """A JSON object."""

    @classmethod
    def of(cls, name: object, arguments: object) -> "Call":
        """Raises ValueError for what a client could not use."""
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not (name and isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError("A call needs a name and an object of arguments.")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        # An escape can stand for half a character, which could not be sent.
        (name + text).encode()
        # Mistral's templates take only ids of nine letters and digits.
        return cls(secrets.token_hex(5)[:9], name, text)


def calls_in_json(text: str) -> tuple[list[Call], str]:
    """Reads objects with a name and arguments, alone, in a row or in a list. Also gives the text that is left."""
    calls, position = [], 0
    try:
        for value, end in _values(text):
            calls.append(Call.of(value.get("name"), value.get("arguments", value.get("parameters", {}))))
            position = end
    except (ValueError, RecursionError):
        pass
    return calls, text[_skip(text, position) :] if calls else text


def _values(text: str) -> Iterator[tuple[dict[str, Any], int]]:
    position = 0
    while text.startswith("{", position := _skip(text, position)):
        value, position = _DECODER.raw_decode(text, position)
        yield value, position


def _skip(text: str, position: int) -> int:
    between = _BETWEEN_CALLS.match(text, position)
    return between.end() if between else position
