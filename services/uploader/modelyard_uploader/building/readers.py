"""Reads a shard's tensors: streamed from the network for safetensors, and through the scratch folder for a pickle."""

import hashlib
import queue
import threading
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol, TypeVar

import safetensors.torch
import torch

from modelyard_uploader.building.sha256 import Sha256
from modelyard_uploader.building.shard_task import MOST_CONNECTIONS, Place
from modelyard_uploader.findings import Tensor
from modelyard_uploader.inspection import pickles
from modelyard_uploader.sources.files import File, corrupt, verified_chunks

T = TypeVar("T")
Report = Callable[[int], None]


class Reader(Protocol):
    def read(self, tensor: Tensor, offset: int, count: int) -> torch.Tensor: ...

    def place(self) -> Place | None:
        """None if the file is not read as a stream."""

    def finish(self) -> None:
        """Raises if what was read is not what the source lists."""


class StreamReader:
    """Reads forwards only, and keeps nothing. With a `start` it goes on from an earlier reader's place."""

    def __init__(self, file: File, header_digest: str, connections: int, start: Place | None) -> None:
        self._file = file
        self._position = start.position if start else 0
        self._sha256 = Sha256(start.hash if start else None)
        self._is_hashed_here = (file.digest or "").startswith("sha256:")
        if self._is_hashed_here or start:
            self._chunks = file.chunks(self._position, patient=True, connections=connections)
        else:
            self._chunks = verified_chunks(file, patient=True, connections=connections)
        self._rest = memoryview(b"")
        if start is None:
            self._require_header(header_digest)

    def read(self, tensor: Tensor, offset: int, count: int) -> torch.Tensor:
        self._skip(tensor.start + offset - self._position)
        data = torch.empty(count, dtype=torch.uint8)
        target, filled = data.numpy().data, 0
        for piece in self._take(count):
            target[filled : filled + len(piece)] = piece
            filled += len(piece)
        return data

    def place(self) -> Place:
        return Place(self._position, self._sha256.state())

    def finish(self) -> None:
        self._skip(self._file.size - self._position)
        next(self._chunks, None)
        if self._is_hashed_here and f"sha256:{self._sha256.hexdigest()}" != self._file.digest:
            raise corrupt(self._file)

    def _require_header(self, digest: str) -> None:
        """The plan was made from a Range request, which no hash covered."""
        length = b"".join(self._take(8))
        header = b"".join(self._take(min(int.from_bytes(length, "little"), self._file.size - 8, 2**27)))
        if hashlib.sha256(length + header).hexdigest() != digest:
            raise corrupt(self._file)

    def _skip(self, count: int) -> None:
        if count < 0:
            raise RuntimeError(f"{self._file.name} is being read out of order")
        for _ in self._take(count):
            pass

    def _take(self, count: int) -> Iterator[memoryview]:
        while count:
            self._rest = self._rest or memoryview(next(self._chunks))
            piece, self._rest = self._rest[:count], self._rest[count:]
            if self._is_hashed_here:
                self._sha256.update(piece)
            self._position += len(piece)
            count -= len(piece)
            yield piece


class LoadedReader:
    """For a file that is on disk and checked already."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self._current = ("", torch.empty(0))

    def read(self, tensor: Tensor, offset: int, count: int) -> torch.Tensor:
        if self._current[0] != tensor.name:
            flat = self._tensors[tensor.name].detach().contiguous().reshape(-1)
            self._current = (tensor.name, flat.view(torch.uint8))
        return self._current[1][tensor.start + offset :][:count]

    def place(self) -> None:
        return None

    def finish(self) -> None:
        self._tensors = {}


def download(file: File, to: Path, report: Report, connections: int = MOST_CONNECTIONS) -> None:
    with to.open("wb") as copy:
        for chunk in verified_chunks(file, patient=True, connections=connections):
            copy.write(chunk)
            report(len(chunk))


def load(file: File, copy: Path) -> dict[str, torch.Tensor]:
    """Mapped rather than read, except for a pickle from before torch 1.6."""
    with copy.open("rb") as opened:
        is_safetensors = opened.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            return dict(safetensors.torch.load_file(copy))
        return dict(torch.load(copy, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(copy)))
    except (MemoryError, OSError):
        raise
    except Exception as error:
        raise pickles.unloadable(file, error) from None


def ahead(items: Iterator[T], most: int) -> Iterator[T]:
    """Makes the items in a thread. A child that fails is killed, so the thread needs no way to be stopped."""
    ready: queue.Queue[T | Exception | None] = queue.Queue(most)

    def fill() -> None:
        try:
            for item in items:
                ready.put(item)
        except Exception as error:
            ready.put(error)
        ready.put(None)

    threading.Thread(target=fill, daemon=True).start()
    while (item := ready.get()) is not None:
        if isinstance(item, Exception):
            raise item
        yield item
