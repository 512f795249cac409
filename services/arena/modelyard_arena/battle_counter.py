"""Keeps a tally up to date with the battle log. A checkpoint in NATS lets a new process skip most of the log."""

import asyncio
import json
from zipfile import BadZipFile

import structlog
from nats.js.errors import BucketNotFoundError, Error
from nats.js.object_store import ObjectStore

from modelyard.broker.buckets.distributed_locks import DistributedLocks
from modelyard.broker.connection import Broker
from modelyard.domain.arena.battles import Battle
from modelyard.settings import Settings
from modelyard_arena.tally import Tally

_BUCKET = "modelyard_tallies"
_NAME = "tally-1"
_BATCH = 500
CHECKPOINT_EVERY = 10_000
# Battles are added in large batches, because each addition sorts all pairs.
_ADDED_AT_ONCE = 100_000
_LOAD_TIMEOUT = 30


class BattleCounter:
    def __init__(self, broker: Broker, locks: DistributedLocks, settings: Settings) -> None:
        self._broker = broker
        self._locks = locks
        self._replicas = settings.nats_replicas
        self._is_loaded = False
        self._start_over()

    def _start_over(self) -> None:
        self.tally = Tally()
        self._position = 0
        self._last_stored_at = ""
        self._counted = self._saved = 0

    async def catch_up(self) -> int:
        """Count the new battles, and return the log's last sequence number."""
        if not self._is_loaded:
            await self._load()
            self._is_loaded = True
        if self._position and not await self._is_the_same_log():
            self._start_over()
        while True:
            log = await self._broker.battles.extent()
            for start in range(max(self._position + 1, log.first_seq, 1), log.last_seq + 1, _ADDED_AT_ONCE):
                await self._add(range(start, min(start + _ADDED_AT_ONCE, log.last_seq + 1)))
            if self._counted <= log.messages:
                return log.last_seq
            structlog.get_logger().info("Battles have been deleted, so the arena counts all battles again")
            self._start_over()

    async def _is_the_same_log(self) -> bool:
        found = await self._broker.battles.read(range(self._position, self._position + 1))
        return [one.stored_at for one in found] == [self._last_stored_at]

    async def _add(self, positions: range) -> None:
        battles: list[Battle] = []
        counted, last = 0, None
        for start in range(0, len(positions), _BATCH):
            for last in await self._broker.battles.read(positions[start : start + _BATCH]):
                counted += 1
                if last.row.battle:
                    battles.append(last.row.battle)
                else:
                    structlog.get_logger().warning(f"The battle {last.row.battle_id} is left out: {last.row.problem}")
        if last:
            self.tally = await asyncio.to_thread(self.tally.with_battles, battles)
            self._position, self._last_stored_at, self._counted = (
                last.row.number,
                last.stored_at,
                self._counted + counted,
            )
        if self._counted - self._saved >= CHECKPOINT_EVERY:
            await self._save()

    async def _save(self) -> None:
        head = json.dumps([self._position, self._last_stored_at, self._counted]).encode()
        body = head + b"\n" + await asyncio.to_thread(self.tally.packed)
        # Two concurrent writers would leave orphaned chunks in the object store.
        async with self._locks.held("tally"):
            await (await self._bucket()).put(_NAME, body)
        self._saved = self._counted

    async def _load(self) -> None:
        bucket = await self._bucket()
        try:
            async with asyncio.timeout(_LOAD_TIMEOUT):
                head, _, packed = ((await bucket.get(_NAME)).data or b"").partition(b"\n")
            marks, self.tally = json.loads(head), Tally.unpacked(packed)
        except (Error, TimeoutError, ValueError, BadZipFile):
            # The checkpoint is missing or is being replaced. Counting from the start gives the same result.
            return
        self._position, self._last_stored_at, self._counted = marks
        self._saved = self._counted

    async def _bucket(self) -> ObjectStore:
        try:
            return await self._broker.js.object_store(_BUCKET)
        except BucketNotFoundError:
            return await self._broker.js.create_object_store(_BUCKET, replicas=self._replicas)
