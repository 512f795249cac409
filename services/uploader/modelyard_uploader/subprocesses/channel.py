"""The protocol between the service and a child: pickled calls go in; progress, then a result or error, come back."""

import pickle
import socket
import struct
import traceback
from contextlib import suppress
from typing import Any, Literal

from modelyard.errors import ModelyardError, SubmissionError

LENGTH = struct.Struct("!Q")
Kind = Literal["progress", "result", "error"]

_REPORT_EVERY = 8 * 2**20

_service: socket.socket | None = None
_unreported = 0


def frame(message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


def report(count: int) -> None:
    """In a child's main thread: this many more bytes are done."""
    global _unreported
    _unreported += count
    if _unreported >= _REPORT_EVERY:
        _flush()


def report_now(count: int) -> None:
    """For work that is slow for its bytes."""
    report(count)
    _flush()


def serve(calls: socket.socket) -> None:
    global _service
    _service = calls
    calls.setblocking(True)
    with suppress(ConnectionError), calls.makefile("rb") as incoming:
        while head := incoming.read(LENGTH.size):
            call = pickle.loads(incoming.read(LENGTH.unpack(head)[0]))
            try:
                result = call()
            except Exception as error:
                _send("error", _portable(error))
            else:
                _flush()
                _send("result", result)


def _flush() -> None:
    global _unreported
    if _unreported:
        _send("progress", _unreported)
    _unreported = 0


def _send(kind: Kind, value: Any) -> None:
    if _service is not None:
        _service.sendall(frame((kind, value)))


def _portable(error: Exception) -> Exception:
    """Unpickling a library's own exception would import that library into the service."""
    if isinstance(error, SubmissionError):
        # The message may quote a model's files. JSON there can hold a lone surrogate, which an event cannot.
        return SubmissionError(error.code, error.message.encode(errors="backslashreplace").decode(), error.hint)
    if isinstance(error, ModelyardError):
        return error
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "out of memory" in str(error):
        return MemoryError(str(error))
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, error.filename)
    plain = RuntimeError(f"{type(error).__name__}: {error}")
    plain.add_note("".join(traceback.format_exception(error)))
    return plain
