"""Reads a shard's tensors: streamed from the network for safetensors, and through the scratch folder for a pickle."""

import hashlib
import queue
import threading
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import safetensors.torch
import torch

from modelyard_uploader.findings import Tensor
from modelyard_uploader.inspection import pickles
from modelyard_uploader.sources.files import File, corrupt, verified_chunks

# Chunks that the download may be ahead of the quantizer.
_READ_AHEAD = 32

Report = Callable[[int], None]


class Reader(Protocol):
    def read(self, tensor: Tensor, offset: int, count: int) -> torch.Tensor:
        """The returned bytes are valid only until the next call."""

    def finish(self) -> None:
        """Raises if what was read is not what the source lists."""


class StreamReader:
    """Reads forwards only, and keeps nothing."""

    def __init__(self, file: File, header_digest: str, report: Report) -> None:
        self._file = file
        self._report = report
        self._chunks = _ahead(verified_chunks(file, patient=True))
        self._rest = memoryview(b"")
        self._position = 0
        self._buffer = torch.empty(0, dtype=torch.uint8)
        # The plan was made from a Range request, which no hash covered.
        length = b"".join(self._take(8))
        header = b"".join(self._take(min(int.from_bytes(length, "little"), file.size - 8, 2**27)))
        if hashlib.sha256(length + header).hexdigest() != header_digest:
            raise corrupt(file)

    def read(self, tensor: Tensor, offset: int, count: int) -> torch.Tensor:
        self._skip(tensor.start + offset - self._position)
        if len(self._buffer) < count:
            self._buffer = torch.empty(count, dtype=torch.uint8)
        target, filled = self._buffer.numpy().data, 0
        for piece in self._take(count):
            target[filled : filled + len(piece)] = piece
            filled += len(piece)
        return self._buffer[:count]

    def finish(self) -> None:
        self._skip(self._file.size - self._position)
        next(self._chunks, None)

    def _skip(self, count: int) -> None:
        if count < 0:
            raise RuntimeError(f"{self._file.name} is being read out of order")
        for _ in self._take(count):
            pass

    def _take(self, count: int) -> Iterator[memoryview]:
        while count:
            if not self._rest:
                self._rest = memoryview(next(self._chunks))
                self._report(len(self._rest))
            piece, self._rest = self._rest[:count], self._rest[count:]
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

    def finish(self) -> None:
        self._tensors = {}


def download(file: File, to: Path, report: Report) -> None:
    with to.open("wb") as copy:
        for chunk in _ahead(verified_chunks(file, patient=True)):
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


def _ahead(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Downloads and hashes in a thread. A child that fails is killed, so the thread needs no way to be stopped."""
    ready: queue.Queue[bytes | Exception | None] = queue.Queue(_READ_AHEAD)

    def fill() -> None:
        try:
            for chunk in chunks:
                ready.put(chunk)
        except Exception as error:
            ready.put(error)
        ready.put(None)

    threading.Thread(target=fill, daemon=True).start()
    while (item := ready.get()) is not None:
        if isinstance(item, Exception):
            raise item
        yield item
