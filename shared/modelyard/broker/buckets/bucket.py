"""A key-value bucket of typed rows, changed only by compare-and-set."""

import asyncio
import random
import re
from collections.abc import Callable
from typing import Generic, TypeVar

from nats.js import JetStreamContext
from nats.js.errors import APIError, BucketNotFoundError, KeyNotFoundError, KeyWrongLastSequenceError
from nats.js.kv import KeyValue
from pydantic import BaseModel

Row = TypeVar("Row", bound=BaseModel)
SINGLE_ROW = "only"
"""The key in a bucket that has one row."""


def _encode(key: str) -> str:
    """Any text can be a key, such as an id that a bare client made up: what NATS would refuse is escaped."""
    return re.sub(r"[^A-Za-z0-9_/-]", lambda match: "".join(f"={byte:02x}" for byte in match[0].encode()), key)


def _decode(key: str) -> str:
    return re.sub(r"(?:=[0-9a-f]{2})+", lambda match: bytes.fromhex(match[0].replace("=", "")).decode(), key)


class Bucket(Generic[Row]):
    def __init__(
        self, js: JetStreamContext, name: str, row: type[Row], replicas: int, ttl: float | None = None
    ) -> None:
        self._js = js
        self._name = f"modelyard_{name}"
        self.stream = f"KV_{self._name}"
        self.ttl = ttl
        self._row = row
        self._replicas = replicas
        self._kv: KeyValue | None = None

    async def declare(self) -> None:
        """Make the bucket now; otherwise its first use does."""
        await self._open()

    async def get(self, key: str) -> Row | None:
        return (await self._read(key))[0]

    async def put(self, key: str, row: Row) -> None:
        await (await self._open()).put(_encode(key), row.model_dump_json().encode())

    async def change(self, key: str, decide: Callable[[Row | None], Row | None]) -> Row | None:
        """Replace the row by `decide(row)`, atomically; None is no row. `decide` runs again after a conflict."""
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
        info = await self._js.stream_info(self.stream)
        return info.created, info.state.last_seq, info.state.messages

    async def items(self) -> dict[str, Row]:
        # From the stream's subjects, not a watch: a watch stalls for some 12 s after a server restart.
        await self._open()
        prefix = f"$KV.{self._name}."
        info = await self._js.stream_info(self.stream, subjects_filter=f"{prefix}>")
        keys = sorted(_decode(subject.removeprefix(prefix)) for subject in info.state.subjects or {})
        rows: dict[str, Row] = {}
        for start in range(0, len(keys), 256):
            batch = keys[start : start + 256]
            found = await asyncio.gather(*map(self.get, batch))
            rows |= {key: row for key, row in zip(batch, found, strict=True) if row is not None}
        return rows

    async def _read(self, key: str) -> tuple[Row | None, int]:
        try:
            entry = await (await self._open()).get(_encode(key))
        except KeyNotFoundError as missing:
            return None, missing.entry.revision if missing.entry else 0
        return self._row.model_validate_json(entry.value or b""), entry.revision or 0

    async def _remove(self, key: str, revision: int) -> None:
        subject = f"$KV.{self._name}.{_encode(key)}"
        headers = {"KV-Operation": "DEL", "Nats-Expected-Last-Subject-Sequence": str(revision)}
        marker = await self._js.publish(subject, headers=headers)
        # Without its marker too, a listing costs what the present rows cost. A newer row is past `seq` and stays.
        await self._js.purge_stream(self.stream, seq=marker.seq + 1, subject=subject)

    async def _open(self) -> KeyValue:
        if self._kv is None:
            try:
                self._kv = await self._js.key_value(self._name)
            except BucketNotFoundError:
                # Not `direct`: only the leader's answer is sure to include the latest write.
                self._kv = await self._js.create_key_value(
                    bucket=self._name, replicas=self._replicas, ttl=self.ttl, direct=False
                )
        return self._kv
