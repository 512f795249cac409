"""The Jinja dialect that chat templates are written in, and the limited process that renders one template.

The process runs this file as a script. It imports nothing of Modelyard, which keeps it small and quick to start.
"""

import json
import marshal
import resource
import signal
import struct
import sys
import time
from datetime import datetime
from functools import lru_cache
from importlib import import_module
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MEMORY_BYTES = 128 * 2**20
REQUEST = struct.Struct("!Id")
"""The size of the variables that follow, and the seconds of CPU time that are left."""
RESPONSE = struct.Struct("!IBd")
"""The size of the text that follows, the outcome, and the seconds of CPU time that were used."""
READY, RENDERED, REFUSED, OUT_OF_MEMORY, TOO_LONG = range(5)
# A template may add this much to four times its own size and that of the chat.
_SPARE_BYTES = 64 * 1024
_REASON_CHARACTERS = 500
# Jinja imports these on first use, and by then no file can be opened.
_IMPORTED_LATE = ("encodings.unicode_escape", "html", "jinja2.debug", "pprint", "textwrap", "unicodedata")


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


@lru_cache(maxsize=8)
def compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _as_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda format: datetime.now().strftime(format),  # noqa: DTZ005
    }
    return environment.from_string(source)


def reason(error: Exception) -> str:
    text = str(error) if type(error) is TemplateError else f"{type(error).__name__}: {error}"
    return " ".join(text[:_REASON_CHARACTERS].split()).encode(errors="replace").decode()


def _render(source: str, request: bytes) -> tuple[int, bytes]:
    try:
        text = compiled(source).render(marshal.loads(request)).encode()
    except MemoryError:
        return OUT_OF_MEMORY, b""
    except Exception as error:
        return REFUSED, reason(error).encode()
    return (TOO_LONG, b"") if len(text) > longest_text(source, request) else (RENDERED, text)


def longest_text(source: str, request: bytes) -> int:
    return 4 * (len(source) + len(request)) + _SPARE_BYTES


def _limit() -> None:
    for module in _IMPORTED_LATE:
        import_module(module)
    for limit in (resource.RLIMIT_CORE, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC):
        resource.setrlimit(limit, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))


def _serve() -> None:
    """The first request is the source. SIGPROF has no handler, so it ends the process even inside one long call."""
    requests, responses = sys.stdin.buffer, sys.stdout.buffer
    source = requests.read(REQUEST.unpack(requests.read(REQUEST.size))[0]).decode()
    _limit()
    responses.write(RESPONSE.pack(0, READY, 0))
    responses.flush()
    while header := requests.read(REQUEST.size):
        size, seconds = REQUEST.unpack(header)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        started = time.process_time()
        outcome, text = _render(source, requests.read(size))
        signal.setitimer(signal.ITIMER_PROF, 0)
        responses.write(RESPONSE.pack(len(text), outcome, time.process_time() - started) + text)
        responses.flush()


if __name__ == "__main__":
    _serve()
