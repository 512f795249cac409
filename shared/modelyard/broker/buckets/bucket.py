"""A key-value bucket of typed rows, changed only by compare-and-set."""

import asyncio
import itertools
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from nats.aio.client import Client
from nats.js import JetStreamContext
from nats.js.api import RawStreamMsg
from nats.js.errors import APIError, BucketNotFoundError, KeyNotFoundError, KeyWrongLastSequenceError, NotFoundError
from nats.js.kv import KeyValue
from pydantic import BaseModel

from modelyard.domain.submissions.state import ServiceName

Row = TypeVar("Row", bound=BaseModel)
SINGLE_ROW = "only"
"""The key in a bucket that has one row."""
_READERS = 32


def _encode(key: str) -> str:
    """Any text can be a key, such as an id that a bare client made up: what NATS would refuse is escaped."""
    return re.sub(r"[^A-Za-z0-9_/-]", lambda match: "".join(f"={byte:02x}" for byte in match[0].encode()), key)


def _decode(key: str) -> str:
    return re.sub(r"(?:=[0-9a-f]{2})+", lambda match: bytes.fromhex(match[0].replace("=", "")).decode(), key)


@dataclass(frozen=True)
class BucketSpec(Generic[Row]):
    name: str
    row: type[Row]
    owner: ServiceName | None
    """The service that decides what the rows mean. None if every service keeps rows of its own there."""
    holds: str
    other_writers: tuple[ServiceName, ...] = ()
    is_backed_up: bool = False
    ttl: float | None = None

    @property
    def stream(self) -> str:
        return f"KV_{self.name}"

    def is_writable_by(self, service: str | None) -> bool:
        """None stands for a command such as `restore`, which may write to any bucket."""
        return service is None or self.owner is None or service in (self.owner, *self.other_writers)


class Bucket(Generic[Row]):
    def __init__(
        self, client: Client, js: JetStreamContext, spec: BucketSpec[Row], replicas: int, service: str | None
    ) -> None:
        self._client = client
        self._js = js
        self._spec = spec
        self._replicas = replicas
        self._service = service
        self._kv: KeyValue | None = None
        self._reconnects = 0

    async def declare(self) -> None:
        """Make the bucket now; otherwise its first use does."""
        await self._open()

    async def get(self, key: str) -> Row | None:
        return (await self._read(key))[0]

    async def put(self, key: str, row: Row) -> None:
        self._require_writer()
        await (await self._open()).put(_encode(key), row.model_dump_json().encode())

    async def change(self, key: str, decide: Callable[[Row | None], Row | None]) -> Row | None:
        """Replace the row by `decide(row)`, atomically; None is no row. `decide` runs again after a conflict."""
        self._require_writer()
        kv = await self._open()
        while True:
            old, revision = await self._read(key)
            new = decide(old)
            if new == old:
                return new
            try:
                if new is None:
                    await self._remove(key, revision)
                else:
                    await kv.update(_encode(key), new.model_dump_json().encode(), last=revision)
            except (KeyWrongLastSequenceError, APIError) as error:
                if not isinstance(error, KeyWrongLastSequenceError) and error.err_code not in (10071, 10164):
                    raise
                await asyncio.sleep(random.uniform(0, 0.01))
            else:
                return new

    async def delete(self, key: str) -> bool:
        existed = await self.get(key) is not None
        await self.change(key, lambda _: None)
        return existed

    async def version(self) -> object:
        """It differs after any write."""
        await self._open()
        info = await self._js.stream_info(self._spec.stream)
        return info.created, info.state.last_seq, info.state.messages

    async def items(self) -> dict[str, Row]:
        # From the stream's subjects, not a watch: a watch stalls for some 12 s after a server restart.
        await self._open()
        prefix = f"$KV.{self._spec.name}."
        info = await self._js.stream_info(self._spec.stream, subjects_filter=f"{prefix}>")
        keys = sorted(_decode(subject.removeprefix(prefix)) for subject in info.state.subjects or {})
        rows: dict[str, Row] = {}
        for start in range(0, len(keys), 256):
            batch = keys[start : start + 256]
            found = await asyncio.gather(*map(self.get, batch))
            rows |= {key: row for key, row in zip(batch, found, strict=True) if row is not None}
        return rows

    async def written_since(self, moment: float) -> dict[str, Row]:
        """The rows whose last write is no older than that. It reads only those, however many older ones there are."""
        await self._open()
        extent = (await self._js.stream_info(self._spec.stream)).state
        # The stream holds each row once, in order of writing, so a binary search finds the first recent one.
        start, high = max(extent.first_seq, 1), extent.last_seq + 1
        end = high
        while start < high:
            middle = (start + high) // 2
            message = await self._next(middle)
            if message and message.time and message.time.timestamp() < moment:
                start = (message.seq or middle) + 1
            else:
                high = middle
        rows: dict[str, Row] = {}

        async def read(position: int, stop: float) -> None:
            while position < stop and (message := await self._next(position)) and (message.seq or 0) < stop:
                key = _decode(str(message.subject).rpartition(".")[2])
                if message.data:
                    rows[key] = self._spec.row.model_validate_json(message.data)
                else:
                    rows.pop(key, None)
                position = (message.seq or position) + 1

        bounds = [start + (end - start) * part // _READERS for part in range(_READERS + 1)]
        await asyncio.gather(*itertools.starmap(read, itertools.pairwise(bounds)))
        # A row that was written meanwhile has moved to the end.
        await read(end, math.inf)
        return rows

    async def _next(self, position: int) -> RawStreamMsg | None:
        try:
            return await self._js.get_msg(self._spec.stream, position, f"$KV.{self._spec.name}.>", next=True)
        except NotFoundError:
            return None

    def _require_writer(self) -> None:
        if not self._spec.is_writable_by(self._service):
            raise RuntimeError(f"The {self._service} may only read {self._spec.name}; the {self._spec.owner} owns it.")

    async def _read(self, key: str) -> tuple[Row | None, int]:
        try:
            entry = await (await self._open()).get(_encode(key))
        except KeyNotFoundError as missing:
            return None, missing.entry.revision if missing.entry else 0
        return self._spec.row.model_validate_json(entry.value or b""), entry.revision or 0

    async def _remove(self, key: str, revision: int) -> None:
        subject = f"$KV.{self._spec.name}.{_encode(key)}"
        headers = {"KV-Operation": "DEL", "Nats-Expected-Last-Subject-Sequence": str(revision)}
        marker = await self._js.publish(subject, headers=headers)
        # Without its marker too, a listing costs what the present rows cost. A newer row is past `seq` and stays.
        await self._js.purge_stream(self._spec.stream, seq=marker.seq + 1, subject=subject)

    async def _open(self) -> KeyValue:
        # A bucket that was made on a full disk is missing once NATS has restarted.
        reconnects = self._client.stats["reconnects"]
        if self._kv is None or reconnects != self._reconnects:
            try:
                self._kv = await self._js.key_value(self._spec.name)
            except BucketNotFoundError:
                # Not `direct`: only the leader's answer is sure to include the latest write.
                self._kv = await self._js.create_key_value(
                    bucket=self._spec.name, replicas=self._replicas, ttl=self._spec.ttl, direct=False
                )
            self._reconnects = reconnects
        return self._kv
