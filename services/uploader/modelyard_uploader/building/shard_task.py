"""The task that the service gives a child process for one shard or one adapter, and its result."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from modelyard.artifacts.manifest import StoredFile
from modelyard.artifacts.s3 import S3Access
from modelyard_uploader.planning.attachment import AdapterLayout
from modelyard_uploader.planning.layout import ShardLayout
from modelyard_uploader.planning.schemes import Scheme

FEWEST_CONNECTIONS = 6
MOST_CONNECTIONS = 16
SAVE_EVERY = 256 * 2**20


class Place(NamedTuple):
    """How far a source is read, and the state of its hash there."""

    position: int
    hash: bytes


class Sent(NamedTuple):
    """How far a multipart upload is written, and the state of its hash there."""

    upload_id: str = ""
    etags: tuple[str, ...] = ()
    rest: bytes = b""
    """The beginning of the next part."""
    hash: bytes = b""


class Progress(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    """All that it takes to go on in the middle of a shard. It is stored only after the parts that it names."""

    plan: str
    pieces: int
    source: Place
    tied_hashes: dict[str, bytes]
    early: dict[str, bytes]
    """Converted bytes whose turn in the file has not come."""
    sent: Sent = Sent()


@dataclass(frozen=True)
class Destination:
    """A multipart upload. The service opens and closes it, so that it can abort it after killing the child."""

    access: S3Access
    key: str
    upload_id: str
    progress_key: str
    progress: Progress | None = None
    """What an earlier attempt saved of this upload."""


@dataclass(frozen=True)
class Method:
    """Performance options. They are not part of the artifact's address."""

    fast_fp8: bool
    gpus: tuple[str, ...]
    """The UUIDs of those that it may use."""
    threads: int
    """The pieces that are converted at once."""
    connections: int = FEWEST_CONNECTIONS
    """To the source, and as many to the store."""
    save_every: int = SAVE_EVERY
    """The bytes of the source after which progress is saved."""


@dataclass(frozen=True)
class ShardTask:
    layout: ShardLayout
    scheme: Scheme | None
    method: Method
    destination: Destination | Path
    scratch: Path
    adapter: Path | None
    """The adapter's weights, fetched once for all shards."""
    is_adapter: bool
    """The shard's source is that file itself."""


@dataclass(frozen=True)
class AdapterTask:
    layout: AdapterLayout
    destination: Destination
    scratch: Path


class FinishedShard(BaseModel, frozen=True):
    """Also stored beside the shard until the manifest is written, so that another attempt need not make it again."""

    file: StoredFile
    etags: list[str]
    tied_digests: list[str]
    device: str
