"""The dialect of Jinja that chat templates are written in, as transformers defines it."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_REASON_CHARACTERS = 500


class _Generation(Extension):
    """`{% generation %}` tells a trainer which text is the model's. It prints what it encloses."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _as_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def new_environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _as_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda format: datetime.now().strftime(format),  # noqa: DTZ005
    }
    return environment


@lru_cache(maxsize=8)
def compiled(source: str) -> Template:
    return new_environment().from_string(source)


def reason(error: Exception) -> str:
    text = str(error) if type(error) is TemplateError else f"{type(error).__name__}: {error}"
    return " ".join(text[:_REASON_CHARACTERS].split()).encode(errors="replace").decode()
