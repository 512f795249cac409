"""Errors carry a stable code, a cause and a way out. Their type says whose fault it is, and so what happens next."""

import math


class ModelyardError(Exception):
    """`code` is stable and listed in docs/reference/errors.md; `message` names the cause; `hint` says what to do."""

    def __init__(self, code: str, message: str, hint: str = "") -> None:
        # All three go to Exception so that the error survives pickling out of a child process.
        super().__init__(code, message, hint)
        self.code = code
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return self.message


def with_hint(message: str, hint: str) -> str:
    """After an engine's output the hint gets a line of its own, or it would read as part of that."""
    return ("\n" if "\n" in message else " ").join(filter(None, (message, hint)))


class SubmissionError(ModelyardError):
    """The submission's own fault. It fails at once and is never retried."""


class TransientError(ModelyardError):
    """May pass by itself. The stage is retried with backoff, up to a limit."""

    retry_after: float = 0
    """Seconds that the other side asked us to wait, if it did."""


class OperatorError(ModelyardError):
    """The installation's fault. The worker turns unready, and submissions wait without using up attempts."""


class OutageError(TransientError):
    """Something that this one job needs is unavailable. The job waits without using up attempts, and others go on."""

    patience: float = math.inf
    """Seconds of waiting after which the submission fails."""
