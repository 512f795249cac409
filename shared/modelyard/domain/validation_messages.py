"""Turns pydantic's errors into plain messages: the field, what is wrong with it, and the nearest valid choice."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

_SHOWN = 5
_BOUNDS = {
    "greater_than_equal": "the lowest allowed is {ge}",
    "less_than_equal": "the highest allowed is {le}",
    "greater_than": "it must be above {gt}",
    "less_than": "it must be below {lt}",
}


def validation_message(error: ValidationError, model: type[BaseModel]) -> str:
    problems = [_describe(details, model) for details in error.errors()[:_SHOWN]]
    if error.error_count() > _SHOWN:
        problems.append(f"There are {error.error_count() - _SHOWN} more problems.")
    return " ".join(problems)


def validation_messages_by_field(error: ValidationError, model: type[BaseModel]) -> list[tuple[list[str], str]]:
    return [([str(part) for part in details["loc"]], _describe(details, model)) for details in error.errors()]


def nearest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word.lower()[:100], list(choices), n=1, cutoff=0)[0]


def _describe(details: ErrorDetails, model: type[BaseModel]) -> str:
    # Tags of a union are written in brackets, and are no part of a field's name.
    path = [str(part)[:80] for part in details["loc"] if not str(part).startswith("(")]
    field, kind, context = ".".join(path), details["type"], details.get("ctx", {})
    if kind == "extra_forbidden":
        # Never the value: under a misspelt key it may be a token.
        return f"Unknown key {field!r}; the nearest valid one is {_nearest_key(path, model)!r}."
    if kind == "missing":
        return f"{field} is required."
    if kind == "value_error":
        return f"{field} {context['error']}.".strip()
    if kind == "json_invalid":
        return f"The body is not JSON: {context['error']}."
    if kind in ("model_type", "model_attributes_type", "dict_type"):
        return f"{field or 'The body'} should be a mapping of keys to values."
    value = repr(details["input"])
    value = value if len(value) <= 60 else value[:57] + "..."
    if kind in _BOUNDS:
        bound = re.sub(r"\{(\w+)\}", lambda name: f"{context[name[1]]:.10g}", _BOUNDS[kind])
        return f"{field} is {value}, but {bound}."
    if kind == "literal_error" and (choices := re.findall(r"'([^']*)'", context["expected"])):
        best = nearest(str(details["input"]), choices)
        return f"{field} is {value}; the nearest valid choice is {best!r} (of {', '.join(choices)})."
    if kind in ("string_too_long", "too_long"):
        return f"{field} is too long; the limit is {context['max_length']}."
    shown = "" if re.search("token$|key$|url$", field) else f" is {value}"
    return f"{field}{shown}: {details['msg'][0].lower()}{details['msg'][1:]}."


def _nearest_key(path: list[str], model: type[BaseModel]) -> str:
    """Match on the last part, so that a misplaced key points to its right place. In a tie, the same level wins."""
    level = "".join(f"{part}." for part in path[:-1])
    keys = sorted(_keys(model), key=lambda key: key == level + key.rpartition(".")[2])
    by_name = {key.rpartition(".")[2]: key for key in keys}
    return by_name[nearest(path[-1], by_name)]


def _keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _keys(field.annotation, f"{prefix}{name}.")
    for member in get_args(annotation):
        yield from _keys(member, prefix)
