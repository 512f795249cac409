"""A compressed copy of the projection in NATS, so that a new process need not read the whole log."""

import asyncio
import gzip
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from nats.js import JetStreamContext
from nats.js.api import ObjectMeta
from nats.js.errors import NotFoundError

from modelyard.broker.projection.schema import FORMAT

BUCKET = "modelyard_projection"
_NAME = f"format-{FORMAT}"
_CHUNK = 2**20


class Snapshot:
    def __init__(self, js: JetStreamContext, database: Path) -> None:
        self._js = js
        self._database = database

    async def position(self) -> int:
        """The last event that the stored snapshot holds, or 0 if there is none."""
        try:
            return int((await (await self._js.object_store(BUCKET)).get_info(_NAME)).description or 0)
        except NotFoundError:
            return 0

    async def save(self, position: int) -> None:
        try:
            objects = await self._js.object_store(BUCKET)
        except NotFoundError:
            # One replica is enough, because a lost snapshot costs only time.
            objects = await self._js.create_object_store(BUCKET)
        with self._scratch() as scratch:
            packed = await asyncio.to_thread(self._pack, Path(scratch))
            with packed.open("rb") as file:
                await objects.put(_NAME, file, ObjectMeta(name=_NAME, description=str(position)))

    async def load(self) -> None:
        """Replaces the database's contents in one transaction, so other processes may have it open."""
        with self._scratch() as scratch:
            packed = Path(scratch, "packed")
            with packed.open("wb") as file:
                await (await self._js.object_store(BUCKET)).get(_NAME, file)
            await asyncio.to_thread(self._unpack, packed)

    def _scratch(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(dir=self._database.parent, prefix="snapshot-")

    def _pack(self, scratch: Path) -> Path:
        copy, packed = scratch / "copy", scratch / "packed"
        _copy_database(self._database, copy)
        with copy.open("rb") as source, gzip.open(packed, "wb", compresslevel=1) as target:
            shutil.copyfileobj(source, target, _CHUNK)
        return packed

    def _unpack(self, packed: Path) -> None:
        copy = packed.with_name("copy")
        with gzip.open(packed) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target, _CHUNK)
        _copy_database(copy, self._database)


def _copy_database(source: Path, target: Path) -> None:
    with closing(sqlite3.connect(source, timeout=30)) as read, closing(sqlite3.connect(target, timeout=30)) as written:
        written.execute("PRAGMA synchronous = OFF")
        read.backup(written)
