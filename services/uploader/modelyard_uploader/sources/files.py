"""A source file, on the Hub or in a folder, and reading it with its hash checked."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from modelyard.errors import TransientError

CHUNK = 2**20
WEIGHT_SUFFIXES = (".safetensors", ".bin")


class File(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def digest(self) -> str | None:
        """`sha256:` or `git:` and the hash that the source states; a folder states none."""

    def chunks(
        self, start: int = 0, end: int | None = None, *, patient: bool = False, connections: int = 1
    ) -> Iterator[bytes]:
        """With `patient`, a transient error is retried, and reading resumes where it stopped.

        A source on the network may use that many `connections`, and hold a few megabytes in memory for each.
        """


@dataclass(frozen=True)
class MemoryFile:
    name: str
    content: bytes = field(repr=False)

    @property
    def size(self) -> int:
        return len(self.content)

    @property
    def digest(self) -> str:
        return f"sha256:{hashlib.sha256(self.content).hexdigest()}"

    def chunks(
        self, start: int = 0, end: int | None = None, *, patient: bool = False, connections: int = 1
    ) -> Iterator[bytes]:
        yield self.content[start:end]


def read_range(file: File, start: int, end: int) -> bytes:
    end = min(end, file.size)
    return b"".join(file.chunks(start, end)) if start < end else b""


def verified_chunks(file: File, *, patient: bool = False, connections: int = 1) -> Iterator[bytes]:
    """The whole file. Nothing read from it can be trusted until the iterator has ended."""
    kind = file.digest and file.digest.partition(":")[0]
    hashed = _hasher(kind, file.size) if kind else None
    for chunk in file.chunks(patient=patient, connections=connections):
        if hashed:
            hashed.update(chunk)
        yield chunk
    if hashed and f"{kind}:{hashed.hexdigest()}" != file.digest:
        raise corrupt(file)


def digest_of(file: File) -> str:
    """The hash that the Hub would state, so that a folder and the repo it was pushed to are one artifact."""
    kind = "sha256" if file.name.endswith(WEIGHT_SUFFIXES) else "git"
    hashed = _hasher(kind, file.size)
    for chunk in file.chunks():
        hashed.update(chunk)
    return f"{kind}:{hashed.hexdigest()}"


def corrupt(file: File) -> TransientError:
    message = f"{file.name} arrived with other contents than the Hub lists for it."
    return TransientError("download_corrupt", message, "If this continues, check any proxy or Hub mirror in between.")


def _hasher(kind: str, size: int) -> "hashlib._Hash":
    return hashlib.sha256() if kind == "sha256" else hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
