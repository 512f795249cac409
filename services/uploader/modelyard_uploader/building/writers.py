"""A safetensors file that is uploaded while it is written, and never held whole."""

import hashlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from modelyard.artifacts.s3 import S3Access, store_errors
from modelyard_uploader.building.shard_task import PARTS_IN_FLIGHT, Destination
from modelyard_uploader.planning.layout import ShardLayout

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_PART = 16 * 2**20
_MAX_PARTS = 10_000


class PartWriter:
    def __init__(self, destination: Destination, size: int) -> None:
        self.sha256 = hashlib.sha256()
        self._destination = destination
        self._client = _client(destination.access)
        # All but the last are of one size, as some stores insist.
        self._part_size = max(_PART, -(-size // _MAX_PARTS))
        self._left = size
        self._pool = ThreadPoolExecutor(PARTS_IN_FLIGHT)
        self._sending: deque[tuple[Future[str], bytearray]] = deque()
        self._etags: list[str] = []
        self._part = bytearray(min(self._part_size, size))
        self._filled = 0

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

    def finish(self) -> list[str]:
        if self._left:
            raise RuntimeError(f"{self._destination.key} is {self._left} bytes shorter than planned")
        with self._pool:
            return self._etags + [sent.result() for sent, _ in self._sending]

    def _send(self) -> None:
        number = len(self._etags) + len(self._sending) + 1
        self._sending.append((self._pool.submit(self._upload, number, self._part), self._part))
        spare = bytearray()
        if len(self._sending) > PARTS_IN_FLIGHT or self._sending[0][0].done():
            sent, spare = self._sending.popleft()
            self._etags.append(sent.result())
        size = min(self._part_size, self._left)
        self._part, self._filled = spare if len(spare) == size else bytearray(size), 0

    def _upload(self, number: int, body: bytearray) -> str:
        to = self._destination
        with store_errors(to.access):
            return self._client.upload_part(
                Bucket=to.access.bucket,
                Key=to.key,
                UploadId=to.upload_id,
                PartNumber=number,
                Body=body,  # type: ignore[arg-type]
            )["ETag"]


class FileWriter:
    """For a shard that stays in the scratch folder."""

    def __init__(self, path: Path) -> None:
        self.sha256 = hashlib.sha256()
        self._file = path.open("wb")

    def write(self, data: memoryview) -> None:
        self.sha256.update(data)
        self._file.write(data)

    def finish(self) -> list[str]:
        self._file.close()
        return []


class TensorWriter:
    """Each tensor's bytes must come in order, but tensors may come in any order. An early one waits in memory."""

    def __init__(self, layout: ShardLayout, parts: PartWriter | FileWriter) -> None:
        self._parts = parts
        self._turns = deque(tensor.name for tensor in layout.tensors)
        self._missing = {tensor.name: tensor.size for tensor in layout.tensors}
        self._early: dict[str, bytearray] = {}
        parts.write(memoryview(layout.header))
        self._advance()

    def write(self, name: str, data: memoryview) -> None:
        self._missing[name] -= len(data)
        if self._missing[name] < 0:
            raise RuntimeError(f"{name} is larger than planned")
        if name == self._turns[0]:
            self._parts.write(data)
            self._advance()
        else:
            self._early.setdefault(name, bytearray()).extend(data)

    def _advance(self) -> None:
        while self._turns and not self._missing[self._turns[0]]:
            self._turns.popleft()
            if self._turns and (early := self._early.pop(self._turns[0], None)):
                self._parts.write(memoryview(early))


@cache
def _client(access: S3Access) -> "S3Client":
    return access.client()
