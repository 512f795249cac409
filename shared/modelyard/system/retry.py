"""The retry policy: whether an error fails a job, retries it or pauses the worker. Pure."""

import errno
from dataclasses import dataclass

from modelyard.errors import ModelyardError, OperatorError, OutageError, SubmissionError, TransientError
from modelyard.system.disk import disk_full

MAX_DELAY = 300
# For a job that waits for a fault to be fixed. It should notice soon when that has happened.
MAX_WAITING_DELAY = 30


@dataclass(frozen=True)
class Fail:
    error: ModelyardError


@dataclass(frozen=True)
class Retry:
    error: ModelyardError
    delay: float


@dataclass(frozen=True)
class Wait:
    """The job is tried again after the delay, and the attempt does not count."""

    error: OutageError
    delay: float


@dataclass(frozen=True)
class Pause:
    """The worker takes no work until the operator's fault is gone."""

    error: OperatorError


def as_modelyard_error(error: BaseException) -> ModelyardError:
    if isinstance(error, BaseExceptionGroup):
        return as_modelyard_error(error.exceptions[0])
    if isinstance(error, ModelyardError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return disk_full(str(error))
    return TransientError(
        "internal_error", f"{type(error).__name__}: {error}", "This may be a bug; the service's log has the traceback."
    )


def decide(
    error: ModelyardError, attempt: int, max_attempts: int | None, first_delay: float, jitter: float, waited: float = 0
) -> Fail | Retry | Wait | Pause:
    """`jitter` is from 0 to 1, and `waited` is the outage's length so far. With no `max_attempts` no job fails."""
    if isinstance(error, OperatorError):
        return Pause(error)
    spread, asked = 0.75 + jitter / 2, error.retry_after if isinstance(error, TransientError) else 0
    if isinstance(error, OutageError):
        if waited < error.patience or max_attempts is None:
            return Wait(error, max(min(first_delay + waited / 2, MAX_WAITING_DELAY) * spread, asked))
        return Fail(TransientError(error.code, f"Gave up after waiting {waited:.0f} s. {error.message}", error.hint))
    if max_attempts is not None:
        if isinstance(error, SubmissionError):
            return Fail(error)
        if attempt >= max_attempts:
            return Fail(exhausted(error.code, error.message, error.hint, attempt))
    longest = MAX_WAITING_DELAY if max_attempts is None else MAX_DELAY
    return Retry(error, max(min(first_delay * 2 ** min(attempt - 1, 20), longest) * spread, asked))


def exhausted(code: str, message: str, hint: str, attempts: int) -> TransientError:
    return TransientError(code, f"Gave up after {attempts} attempts. {message}", hint)
