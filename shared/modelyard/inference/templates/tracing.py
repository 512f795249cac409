"""Finds what a template writes around the messages' texts, for all chats that have the same roles in the same order.

The template is rendered with a stand-in for each text. A stand-in is no `str`, so the only things that can be done to
it are those that are written here. Each of them notes what it has assumed about the real text. Anything else ends the
trace, and such chats are then rendered one by one.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template

from modelyard.inference.templates.dialect import new_environment


class _Untraceable(BaseException):
    """Not an `Exception`, which some of Jinja's tests would take for an answer."""


def _give_up(*_: object) -> NoReturn:
    raise _Untraceable


class _Assumptions:
    def __init__(self) -> None:
        self.absent: set[str] = set()
        self.is_stripped = False


class _Text:
    """Literal strings, and the numbers of the messages whose texts stand between them. No text is empty."""

    def __init__(self, parts: list[str | int], assumptions: _Assumptions) -> None:
        self._parts = [part for part in parts if part != ""]
        self._assumptions = assumptions

    __str__ = __repr__ = __hash__ = __len__ = __iter__ = __getitem__ = __getattr__ = __int__ = __float__ = _give_up

    def __bool__(self) -> bool:
        return True

    def __add__(self, other: object) -> "str | _Text":
        return _join([self, other])

    def __radd__(self, other: object) -> "str | _Text":
        return _join([other, self])

    def __contains__(self, other: object) -> bool:
        if type(other) is not str or not other or len(self._parts) > 1:
            raise _Untraceable
        self._assumptions.absent.add(other)
        return False

    def __eq__(self, other: object) -> bool:
        return other not in (None, "") and other in self if type(other) is not _Text else _give_up()

    def startswith(self, other: object) -> bool:
        return other in self

    endswith = startswith

    def split(self, separator: object) -> list["_Text"]:
        self.__contains__(separator)
        return [self]

    def replace(self, old: object, new: object) -> "_Text":
        return self.split(old)[0] if type(new) is str else _give_up()

    def strip(self) -> "_Text":
        parts = list(self._parts)
        for at, strip in ((0, str.lstrip), (-1, str.rstrip)):
            while isinstance(edge := parts[at], str) and not strip(edge):
                del parts[at]
            if isinstance(edge, str):
                parts[at] = strip(edge)
            else:
                self._assumptions.is_stripped = True
        return _Text(parts, self._assumptions)


def _as_text(value: object) -> "str | _Text":
    return value if type(value) is _Text else str(value)


def _join(values: Iterable[Any]) -> "str | _Text":
    values = list(values)
    if any(type(one) not in (str, _Text) for one in values):
        raise _Untraceable
    if not (texts := [one for one in values if type(one) is _Text]):
        return "".join(values)
    parts = [part for one in values for part in (one._parts if type(one) is _Text else [one])]
    return _Text(parts, texts[0]._assumptions)


@lru_cache(maxsize=1)
def _traced(source: str) -> Template:
    environment: Any = new_environment()
    environment.concat = _join
    environment.globals["strftime_now"] = _give_up
    filters, tests = dict(environment.filters), dict(environment.tests)
    environment.filters["trim"] = lambda one, *more: (
        one.strip(*more) if type(one) is _Text else filters["trim"](one, *more)
    )
    environment.filters["string"] = lambda one: one if type(one) is _Text else filters["string"](one)
    for name in ("string", "iterable", "sequence"):
        environment.tests[name] = lambda one, name=name: type(one) is _Text or tests[name](one)
    template: Template = environment.from_string(source)
    # The code that Jinja generates prints a value with `str`, and carries out `~` with `str_join`.
    template.root_render_func.__globals__.update(str=_as_text, str_join=lambda values: _join(map(_as_text, values)))
    return template


def trace(source: str, variables: dict[str, Any]) -> dict[str, Any] | None:
    """The fields of a `Skeleton`, or None if the template does more with the texts."""
    assumptions = _Assumptions()
    for number, message in enumerate(variables["messages"]):
        holder, key = (message["content"][0], "text") if isinstance(message["content"], list) else (message, "content")
        holder[key] = _Text([number], assumptions)
    try:
        text: str | _Text = _traced(source).render(variables)
    except _Untraceable:
        return None
    parts = text._parts if isinstance(text, _Text) else [text]
    return {"parts": parts, "absent": sorted(assumptions.absent), "is_stripped": assumptions.is_stripped}
