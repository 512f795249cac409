"""Each submission's own log and latest progress. Writing never blocks, and works from any thread."""

import asyncio
import json
from collections import deque

from nats.js import JetStreamContext
from nats.js.errors import NotFoundError

from modelyard.broker import topology
from modelyard.broker.event_log import as_stored
from modelyard.domain.record import LogLine, Progress

MAX_ENTRY_LENGTH = 8000


class Journal:
    def __init__(self, js: JetStreamContext) -> None:
        self._js = js
        self._lines: deque[tuple[str, bytes]] = deque(maxlen=10_000)
        self._progress: dict[str, Progress] = {}
        self._flushing = asyncio.Lock()

    def write(self, submission_id: str, level: str, entry: str) -> None:
        self._lines.append((submission_id, json.dumps({"level": level, "entry": entry[:MAX_ENTRY_LENGTH]}).encode()))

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

    async def lines(self, submission_id: str, after: int = 0) -> list[LogLine]:
        lines: list[LogLine] = []
        while len(lines) < topology.LOG_LINES:
            try:
                stored = as_stored(
                    await self._js.get_msg(
                        topology.LOGS, seq=after + 1, subject=f"modelyard_logs.{submission_id}", next=True
                    )
                )
            except NotFoundError:
                break
            after = stored.sequence
            lines.append(LogLine(sequence=after, timestamp=stored.timestamp, **json.loads(stored.body)))
        return lines
