"""The task that the service gives a child process for one shard or one adapter, and its result."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from modelyard.artifacts.manifest import StoredFile
from modelyard.artifacts.s3 import S3Access
from modelyard_uploader.planning.attachment import AdapterLayout
from modelyard_uploader.planning.layout import ShardLayout
from modelyard_uploader.planning.schemes import Scheme

PARTS_IN_FLIGHT = 4


@dataclass(frozen=True)
class Destination:
    """A multipart upload. The service opens and closes it, so that it can abort it after killing the child."""

    access: S3Access
    key: str
    upload_id: str


@dataclass(frozen=True)
class Method:
    """Performance options. They are not part of the artifact's address."""

    fast_fp8: bool
    gpus: tuple[str, ...]
    """The UUIDs of those that it may use."""
    threads: int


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
