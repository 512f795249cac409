"""Each submission's own log and latest progress. Writing never blocks, and works from any thread."""

import asyncio
import json
from collections import deque
from datetime import UTC, datetime, timedelta

from nats.js import JetStreamContext
from nats.js.errors import NotFoundError

from modelyard.broker.streams import topology
from modelyard.broker.streams.event_log import as_stored
from modelyard.domain.submissions.record import LogLine, Progress
from modelyard.domain.submissions.state import Stored

MAX_ENTRY_LENGTH = 8000
# A submission's first line comes a little after it was made.
_FIRST_LINE = timedelta(minutes=1)


class Journal:
    def __init__(self, js: JetStreamContext) -> None:
        self._js = js
        self._lines: deque[tuple[str, bytes]] = deque(maxlen=10_000)
        self._progress: dict[str, Progress] = {}
        self._flushing = asyncio.Lock()

    def write(self, submission_id: str, level: str, entry: str) -> None:
        if len(entry) > MAX_ENTRY_LENGTH:
            entry = f"{entry[:MAX_ENTRY_LENGTH]} [{len(entry) - MAX_ENTRY_LENGTH:,} more characters were cut]"
        self._lines.append((submission_id, json.dumps({"level": level, "entry": entry}).encode()))

    def report(self, submission_id: str, progress: Progress) -> None:
        """Only the latest report before each flush is sent."""
        self._progress[submission_id] = progress

    async def flush(self) -> None:
        async with self._flushing:
            while self._lines:
                submission_id, body = self._lines[0]
                await self._js.publish(f"modelyard_logs.{submission_id}", body)
                self._lines.popleft()
            for submission_id in list(self._progress):
                body = self._progress.pop(submission_id).model_dump_json().encode()
                await self._js.publish(f"modelyard_progress.{submission_id}", body)

    async def progress(self, submission_id: str) -> Progress | None:
        try:
            message = await self._js.get_msg(topology.PROGRESS, subject=f"modelyard_progress.{submission_id}")
        except NotFoundError:
            return None
        return Progress.model_validate_json(message.data or b"")

    async def lines(self, submission_id: str, after: int = 0, since: datetime | None = None) -> list[LogLine]:
        """With a first line that says so if earlier ones are gone. `since` is when the log began, if that matters."""
        lines: list[LogLine] = []
        while len(lines) <= topology.LOG_LINES and (
            stored := await self._next(f"modelyard_logs.{submission_id}", after)
        ):
            after = stored.sequence
            lines.append(LogLine(sequence=after, timestamp=stored.timestamp, **json.loads(stored.body)))
        if len(lines) > topology.LOG_LINES:
            lines[0] = _notice(lines[0].sequence, lines[0].timestamp, f"were cut; a log keeps {topology.LOG_LINES:,}")
        elif since and (dropped := await self._dropped_after(since)):
            lines.insert(0, _notice(dropped, since, "may have been cut, because of their age or to free space"))
        return lines

    async def _dropped_after(self, moment: datetime) -> int:
        """The last position that the whole stream has dropped, if all that it has left is well after that moment."""
        extent = (await self._js.stream_info(topology.LOGS)).state
        dropped = extent.first_seq - 1 if extent.messages else extent.last_seq
        oldest = await self._next("modelyard_logs.*", dropped) if dropped and extent.messages else None
        return dropped if (oldest.timestamp if oldest else datetime.now(UTC)) > moment + _FIRST_LINE else 0

    async def _next(self, subject: str, after: int) -> Stored | None:
        try:
            return as_stored(await self._js.get_msg(topology.LOGS, seq=after + 1, subject=subject, next=True))
        except NotFoundError:
            return None


def _notice(sequence: int, timestamp: datetime, fate: str) -> LogLine:
    return LogLine(sequence=sequence, timestamp=timestamp, level="WARNING", entry=f"Earlier lines {fate}.")
