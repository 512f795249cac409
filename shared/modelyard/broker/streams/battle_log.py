"""The log of battles. Like an event, each is stored at most once, and the server sees to that."""

import asyncio
import json
import re
from contextlib import suppress
from typing import NamedTuple

from nats.js import JetStreamContext
from nats.js.api import RawStreamMsg, StreamState
from nats.js.errors import NotFoundError

from modelyard.broker.streams import topology
from modelyard.broker.streams.event_log import publish_once
from modelyard.domain.arena.battles import Battle
from modelyard.parsing.battles import BattleRow, row_of


class StoredBattle(NamedTuple):
    row: BattleRow
    """Its number is its position in the log."""
    stored_at: str


def _subject(battle_id: str) -> str:
    """Any text can be an id. What is not plainly one token is escaped."""
    token = re.sub(r"[^A-Za-z0-9_-]", lambda match: "".join(f"={byte:02x}" for byte in match[0].encode()), battle_id)
    return f"modelyard_battles.{token}"


def _read(message: RawStreamMsg) -> StoredBattle:
    position, fields = message.seq or 0, None
    with suppress(ValueError, RecursionError):
        fields = json.loads(message.data or b"")
    battle_id = str(message.subject).partition(".")[2]
    if isinstance(fields, dict):
        row = row_of(position, fields | {"battle_id": None})._replace(battle_id=battle_id)
    else:
        row = BattleRow(position, battle_id, None, "it is no JSON object.")
    return StoredBattle(row, str(message.time))


class BattleLog:
    def __init__(self, js: JetStreamContext) -> None:
        self._js = js

    async def append(self, battle_id: str, battle: Battle) -> bool:
        """False if there is one of that id already; that one stands."""
        body = json.dumps(battle._asdict()).encode()
        return await publish_once(self._js, topology.BATTLES, _subject(battle_id), body)

    async def get(self, battle_id: str) -> Battle | None:
        try:
            return _read(await self._js.get_msg(topology.BATTLES, subject=_subject(battle_id))).row.battle
        except NotFoundError:
            return None

    async def extent(self) -> StreamState:
        return (await self._js.stream_info(topology.BATTLES)).state

    async def read(self, positions: range) -> list[StoredBattle]:
        async def at(position: int) -> StoredBattle | None:
            try:
                return _read(await self._js.get_msg(topology.BATTLES, seq=position))
            except NotFoundError:
                return None

        return [found for found in await asyncio.gather(*map(at, positions)) if found]
