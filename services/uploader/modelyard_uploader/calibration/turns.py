"""An uploader calibrates one model at a time, and outside its slots, so that other submissions do not wait for it."""

from collections.abc import Iterator
from contextlib import contextmanager

from modelyard.workers.stage import Job, NotYet

_LOOK_AGAIN = 2.0


class Turns:
    def __init__(self) -> None:
        self._holder: str | None = None
        self._sent_away: set[str] = set()

    def require_worth_trying(self, job: Job) -> None:
        """A job that is only waiting for its turn is not inspected again each time that it looks."""
        if job.submission_id in self._sent_away:
            raise NotYet(_LOOK_AGAIN)

    @contextmanager
    def take(self, job: Job) -> Iterator[None]:
        """A job that finds the turn taken goes back to the queue, where another uploader may get it."""
        if self._holder:
            self._sent_away.add(job.submission_id)
            job.report("waiting", "Waiting for the uploader to finish calibrating another model.")
            raise NotYet(_LOOK_AGAIN)
        self._holder = job.submission_id
        try:
            yield
        finally:
            self._holder = None
            self._sent_away.clear()
