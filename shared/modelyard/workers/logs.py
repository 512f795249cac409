"""Structured logs. A line about a submission also goes to that submission's own log."""

import logging
import sys
from contextlib import suppress

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor, WrappedLogger

from modelyard.broker.streams.journal import Journal


def log_of(submission_id: str, *, for_its_owner: bool = True) -> FilteringBoundLogger:
    logger: FilteringBoundLogger = structlog.get_logger(submission_id=submission_id)
    return logger if for_its_owner else only_for_operators(logger)


def only_for_operators(logger: FilteringBoundLogger) -> FilteringBoundLogger:
    """Its lines stay out of a submission's own log."""
    return logger.bind(_only_ours=True)


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger = structlog.get_logger().bind(library=record.name)
        logger.log(min(record.levelno, logging.CRITICAL) // 10 * 10, record.getMessage(), exc_info=record.exc_info)


class _Printer(structlog.PrintLogger):
    def msg(self, message: str) -> None:
        # A full disk loses the line, and must not end the work that logged it.
        with suppress(OSError):
            super().msg(message)

    info = warning = error = critical = msg


def configure_logs(log_format: str, service: str | None = None, journal: Journal | None = None) -> None:
    def copy_to_journal(_: WrappedLogger, level: str, line: EventDict) -> EventDict:
        if not line.pop("_only_ours", False) and journal and "submission_id" in line:
            journal.write(line["submission_id"], line["level"].upper(), str(line["event"]))
        return {**line, "service": service} if log_format == "json" and service else line

    # Plain tracebacks: the rich ones print local variables, and those may hold a token.
    renderer: list[Processor] = (
        [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
        if log_format == "json"
        else [structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback)]
    )
    printer = _Printer(sys.stderr)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            copy_to_journal,
            structlog.processors.TimeStamper(fmt="iso"),
            *renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: printer,
    )
    logging.basicConfig(handlers=[_FromLibraries(logging.WARNING)])
