"""A safetensors file that is uploaded while it is written, and never held whole."""

import hashlib
import queue
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from modelyard.artifacts.s3 import S3Access, store_errors
from modelyard.errors import ModelyardError
from modelyard_uploader.building.sha256 import Sha256
from modelyard_uploader.building.shard_task import FEWEST_CONNECTIONS, MOST_CONNECTIONS, Destination, Progress, Sent
from modelyard_uploader.planning.layout import ShardLayout

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_PART = 8 * 2**20
_MAX_PARTS = 10_000


def part_size(file_size: int) -> int:
    """All parts but the last are of one size, as some stores insist."""
    return max(_PART, -(-file_size // _MAX_PARTS))


class PartWriter:
    """Holds one part for each connection, and the one that is being filled."""

    def __init__(
        self,
        destination: Destination,
        size: int,
        connections: int = FEWEST_CONNECTIONS,
        earlier: Progress | None = None,
    ) -> None:
        self.sha256 = Sha256(earlier.sent.hash if earlier else None)
        self._destination = destination
        self._client = _client(destination.access)
        self._part_size = part_size(size)
        self._pool, self._saver = ThreadPoolExecutor(connections), ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._sending: deque[Future[str]] = deque()
        # Last in, first out: a part's memory is taken only once all earlier ones are busy.
        self._spares: queue.LifoQueue[bytearray] = queue.LifoQueue()
        for _ in range(connections):
            self._spares.put(bytearray())
        sent = earlier.sent if earlier else Sent()
        self._etags = list(sent.etags)
        self._left = size - len(sent.etags) * self._part_size
        self._part = bytearray(min(self._part_size, self._left))
        self._part[: len(sent.rest)], self._filled = sent.rest, len(sent.rest)
        self._left -= self._filled
        self._size = size

    @property
    def count(self) -> int:
        """The parts that have left, whether or not they have arrived."""
        return len(self._etags) + len(self._sending)

    @property
    def written(self) -> int:
        return self._size - self._left

    @property
    def can_save(self) -> bool:
        return self._left > 0 and (self._saving is None or self._saving.done())

    def write(self, data: memoryview) -> None:
        self.sha256.update(data)
        if len(data) > self._left:
            raise RuntimeError(f"{self._destination.key} is longer than planned")
        while data:
            piece, data = data[: len(self._part) - self._filled], data[len(self._part) - self._filled :]
            memoryview(self._part)[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)
            self._left -= len(piece)
            if self._filled == len(self._part):
                self._send()

    def save(self, progress: Progress) -> None:
        """Stores it with this writer's own state, as soon as the parts that have left have arrived."""
        to, etags, sending = self._destination, list(self._etags), list(self._sending)
        sent = Sent(to.upload_id, (), bytes(memoryview(self._part)[: self._filled]), self.sha256.state())

        def store() -> None:
            # The shard does not depend on this. A part that fails is reported by `write` or `finish`.
            with suppress(ModelyardError), store_errors(to.access):
                arrived = sent._replace(etags=(*etags, *(part.result() for part in sending)))
                body = progress.model_copy(update={"sent": arrived}).model_dump_json().encode()
                self._client.put_object(Bucket=to.access.bucket, Key=to.progress_key, Body=body)

        self._saving = self._saver.submit(store)

    def finish(self) -> list[str]:
        if self._left:
            raise RuntimeError(f"{self._destination.key} is {self._left} bytes shorter than planned")
        with self._pool, self._saver:
            if self._saving:
                self._saving.result()
            return self._etags + [sent.result() for sent in self._sending]

    def _send(self) -> None:
        self._sending.append(self._pool.submit(self._upload, self.count + 1, self._part))
        spare, size = self._spares.get(), min(self._part_size, self._left)
        self._part, self._filled = spare if len(spare) == size else bytearray(size), 0
        while self._sending and self._sending[0].done():
            self._etags.append(self._sending.popleft().result())

    def _upload(self, number: int, body: bytearray) -> str:
        to = self._destination
        try:
            with store_errors(to.access):
                return self._client.upload_part(
                    Bucket=to.access.bucket,
                    Key=to.key,
                    UploadId=to.upload_id,
                    PartNumber=number,
                    Body=body,  # type: ignore[arg-type]
                )["ETag"]
        finally:
            self._spares.put(body)


class FileWriter:
    """For a shard that stays in the scratch folder."""

    def __init__(self, path: Path) -> None:
        self.sha256 = hashlib.sha256()
        self.count = self.written = 0
        self._file = path.open("wb")

    def write(self, data: memoryview) -> None:
        self.sha256.update(data)
        self.written += self._file.write(data)

    def finish(self) -> list[str]:
        self._file.close()
        return []


class TensorWriter:
    """Each tensor's bytes must come in order, but tensors may come in any order. An early one waits in memory."""

    def __init__(self, layout: ShardLayout, parts: PartWriter | FileWriter, earlier: Progress | None = None) -> None:
        self._parts = parts
        self._turns = deque(tensor.name for tensor in layout.tensors)
        self.early = {name: bytearray(data) for name, data in earlier.early.items()} if earlier else {}
        if earlier is None:
            parts.write(memoryview(layout.header))
        self._missing: dict[str, int] = {}
        written = parts.written - len(layout.header)
        for tensor in layout.tensors:
            self._missing[tensor.name] = max(tensor.size - written, 0) - len(self.early.get(tensor.name, b""))
            written = max(written - tensor.size, 0)
        self._advance()

    def write(self, name: str, data: memoryview) -> None:
        self._missing[name] -= len(data)
        if self._missing[name] < 0:
            raise RuntimeError(f"{name} is larger than planned")
        if name == self._turns[0]:
            self._parts.write(data)
            self._advance()
        else:
            self.early.setdefault(name, bytearray()).extend(data)

    def _advance(self) -> None:
        while self._turns and not self._missing[self._turns[0]]:
            self._turns.popleft()
            if self._turns and (early := self.early.pop(self._turns[0], None)):
                self._parts.write(memoryview(early))


@cache
def _client(access: S3Access) -> "S3Client":
    # One more connection saves the progress.
    return replace(access, connections=MOST_CONNECTIONS + 1).client()
