"""The retry policy: whether an error fails a job, retries it or pauses the worker. Pure."""

import errno
from dataclasses import dataclass

from modelyard.errors import ModelyardError, OperatorError, SubmissionError, TransientError

MAX_DELAY = 300


@dataclass(frozen=True)
class Fail:
    error: ModelyardError


@dataclass(frozen=True)
class Retry:
    error: ModelyardError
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
        hint = "Free space where MODELYARD_HOME is, or an uploader's MODELYARD_SCRATCH_DIR."
        return OperatorError("disk_full", f"Cannot write to disk: {error}.", hint)
    return TransientError(
        "internal_error", f"{type(error).__name__}: {error}", "This may be a bug; the service's log has the traceback."
    )


def decide(
    error: ModelyardError, attempt: int, max_attempts: int | None, first_delay: float, jitter: float
) -> Fail | Retry | Pause:
    """`jitter` is between 0 and 1. With no `max_attempts` a job is never failed."""
    if isinstance(error, OperatorError):
        return Pause(error)
    if max_attempts is not None:
        if isinstance(error, SubmissionError):
            return Fail(error)
        if attempt >= max_attempts:
            return Fail(exhausted(error.code, error.message, error.hint, attempt))
    delay = min(first_delay * 2 ** min(attempt - 1, 20), MAX_DELAY) * (0.75 + jitter / 2)
    return Retry(error, max(delay, error.retry_after if isinstance(error, TransientError) else 0))


def exhausted(code: str, message: str, hint: str, attempts: int) -> TransientError:
    return TransientError(code, f"Gave up after {attempts} attempts. {message}", hint)
