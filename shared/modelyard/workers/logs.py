"""Structured logs. A line about a submission also goes to that submission's own log."""

import logging
import sys

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor, WrappedLogger

from modelyard.broker.journal import Journal


def log_of(submission_id: str) -> FilteringBoundLogger:
    logger: FilteringBoundLogger = structlog.get_logger(submission_id=submission_id)
    return logger


def configure_logs(log_format: str, journal: Journal | None = None) -> None:
    def copy_to_journal(_: WrappedLogger, level: str, line: EventDict) -> EventDict:
        if journal and "submission_id" in line:
            journal.write(line["submission_id"], line["level"].upper(), str(line["event"]))
        return line

    # Plain tracebacks: the rich ones print local variables, and those may hold a token.
    renderer: list[Processor] = (
        [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
        if log_format == "json"
        else [structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback)]
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            copy_to_journal,
            structlog.processors.TimeStamper(fmt="iso"),
            *renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
