"""The limited process that renders one template. It imports only Jinja, which keeps it small and quick to start."""

import json
import marshal
import resource
import signal
import struct
import sys
import time
from importlib import import_module

from modelyard.inference.templates.dialect import compiled, reason
from modelyard.inference.templates.tracing import trace

MEMORY_BYTES = 128 * 2**20
REQUEST = struct.Struct("!IBd")
"""The size of what follows, the task, and the seconds of CPU time that are left."""
LOAD, RENDER, TRACE = range(3)
RESPONSE = struct.Struct("!IBd")
"""The size of the text that follows, the outcome, and the seconds of CPU time that were used."""
DONE, REFUSED, OUT_OF_MEMORY, TOO_LONG = range(4)
# A template may add this much to four times its own size and that of the chat.
_SPARE_BYTES = 64 * 1024
# Jinja imports these on first use, and by then no file can be opened.
_IMPORTED_LATE = ("encodings.unicode_escape", "html", "jinja2.debug", "pprint", "textwrap", "unicodedata")


def longest_text(source: str, request: bytes) -> int:
    return 4 * (len(source) + len(request)) + _SPARE_BYTES


def _work(task: int, source: str, request: bytes) -> tuple[int, bytes]:
    try:
        variables = marshal.loads(request)
        text = (json.dumps(trace(source, variables)) if task == TRACE else compiled(source).render(variables)).encode()
    except MemoryError:
        return OUT_OF_MEMORY, b""
    except Exception as error:
        return REFUSED, reason(error).encode()
    return (TOO_LONG, b"") if len(text) > longest_text(source, request) else (DONE, text)


def _limit() -> None:
    for module in _IMPORTED_LATE:
        import_module(module)
    for limit in (resource.RLIMIT_CORE, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC):
        resource.setrlimit(limit, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))


def serve() -> None:
    _limit()
    source, requests, responses = "", sys.stdin.buffer, sys.stdout.buffer
    while header := requests.read(REQUEST.size):
        size, task, seconds = REQUEST.unpack(header)
        request, started = requests.read(size), time.process_time()
        if task == LOAD:
            source, outcome, text = request.decode(), DONE, b""
        else:
            # SIGPROF has no handler, so it ends the process even inside one long call.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            outcome, text = _work(task, source, request)
            signal.setitimer(signal.ITIMER_PROF, 0)
        responses.write(RESPONSE.pack(len(text), outcome, time.process_time() - started) + text)
        responses.flush()
