"""Every model's standing, as one row that the arena writes and gateways read. It can be deleted, and is made again."""

import base64
import json
import zlib

from pydantic import BaseModel

from modelyard.broker.buckets.bucket import Bucket
from modelyard.domain.arena.standings import Standing

_KEY = "standings"


class PackedStandings(BaseModel, frozen=True):
    position: int
    """How far the log of battles had got."""
    packed: str
    """Compressed, so that some 25,000 models fit NATS's default limit on a message."""


class Ratings:
    def __init__(self, bucket: Bucket[PackedStandings]) -> None:
        self._bucket = bucket
        self._standings: dict[str, Standing] = {}
        self._position = 0
        self._version: object = None

    async def publish(self, standings: dict[str, Standing], position: int, log_end: int) -> None:
        """Unless another arena has published newer ones. Those from beyond the log's end are of another log."""
        if position != await self.position() or standings != self._standings:
            packed = base64.b64encode(zlib.compress(json.dumps(standings).encode())).decode()
            row = PackedStandings(position=position, packed=packed)
            await self._bucket.change(_KEY, lambda old: old if old and position < old.position <= log_end else row)

    async def standings(self) -> dict[str, Standing]:
        """The best first, and the unrated last."""
        if (version := await self._bucket.version()) != self._version:
            row = await self._bucket.get(_KEY)
            found = json.loads(zlib.decompress(base64.b64decode(row.packed))) if row else {}
            self._version, self._standings = version, {name: Standing(*fields) for name, fields in found.items()}
            self._position = row.position if row else 0
        return self._standings

    async def position(self) -> int:
        """In the log of battles, of the last one that the standings count."""
        await self.standings()
        return self._position
