"""Reading and appending events."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

from nats.js import JetStreamContext
from nats.js.api import RawStreamMsg
from nats.js.errors import APIError, NotFoundError

from modelyard.broker.streams import topology
from modelyard.domain.submissions.events import EVENTS, Event
from modelyard.domain.submissions.state import StageName, State, Stored, fold

# How NATS 2.9 to 2.15, alone or clustered, say that a subject is taken.
_TAKEN = (10071, 10077, 10164)


def as_stored(message: RawStreamMsg) -> Stored:
    name = str(message.subject).split(".")[1]
    return Stored(name, message.data or b"", message.time or datetime.now(UTC), message.seq or 0)


def is_subject_token(text: str) -> bool:
    """Exactly one token of a subject, and no wildcard. A subject that is too long would cost us the connection."""
    return text not in ("", "*", ">") and len(text.encode()) <= 256 and set(text).isdisjoint(". \t\r\n")


async def publish_once(js: JetStreamContext, stream: str, subject: str, body: bytes) -> bool:
    """To a stream that keeps one message for each subject. False if this one is taken."""
    attempt = 0
    while True:
        try:
            await js.publish(subject, body)
        except APIError as error:
            if error.err_code not in _TAKEN:
                raise
            with suppress(NotFoundError):
                await js.get_msg(stream, subject=subject)
                return False
            # In a cluster the winner may still be in flight, or may have lost too. A full disk looks the same.
            attempt += 1
            if attempt == 5:
                raise
            await asyncio.sleep(0.05 * attempt)
        else:
            return True


class EventLog:
    def __init__(self, js: JetStreamContext) -> None:
        self._js = js

    async def state(self, submission_id: str) -> State:
        if not is_subject_token(submission_id):
            return fold(submission_id, [])
        # A get for each event: a filtered consumer takes a second on a large NATS 2.9 log.
        found = await asyncio.gather(*(self.stored(name, submission_id) for name in EVENTS))
        return fold(submission_id, filter(None, found))

    async def stored(self, event_name: str, submission_id: str) -> Stored | None:
        try:
            return as_stored(await self._js.get_msg(topology.EVENTS, subject=f"modelyard.{event_name}.{submission_id}"))
        except NotFoundError:
            return None

    async def append(self, submission_id: str, event: Event) -> bool:
        """False if the submission has such an event already; that one stands."""
        subject = f"modelyard.{event.event_name}.{submission_id}"
        return await publish_once(self._js, topology.EVENTS, subject, event.encode())

    async def woken(self, stage: StageName) -> set[str]:
        """The jobs for which a call to `wake` is pending, or is being worked on."""
        info = await self._js.stream_info(topology.WORK, subjects_filter=f"modelyard_work.{stage}.*")
        return {subject.rpartition(".")[2] for subject in info.state.subjects or {}}

    async def wake(self, stage: StageName, submission_id: str) -> None:
        """Have a stage look at a submission or an evaluation again. Does nothing if such a call is still pending."""
        try:
            await self._js.publish(f"modelyard_work.{stage}.{submission_id}")
        except APIError as error:
            if error.err_code not in _TAKEN:
                raise
