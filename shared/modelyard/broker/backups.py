"""Backs up the lasting data in NATS to one file, and restores it. The file is a ZIP of snapshots and `backup.json`."""

import asyncio
import tempfile
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from nats.js.errors import NotFoundError
from pydantic import BaseModel, SecretStr, ValidationError

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.hub_tokens import TokenCipher
from modelyard.broker.connection import Broker, BrokerError, connect
from modelyard.broker.streams import snapshots, topology
from modelyard.errors import OperatorError
from modelyard.settings import Settings
from modelyard.version import __version__

_FORMAT = 1
_MANIFEST = "backup.json"
_MAX_WAIT = 20
# The event log is saved first, so the buckets are never older than the log. It is restored last, so that an
# interrupted restore can be run again.
STREAMS = (
    topology.EVENTS,
    topology.BATTLES,
    topology.LOGS,
    *(spec.stream for spec in catalog.ALL if spec.is_backed_up),
)


class BackupManifest(BaseModel):
    format: int
    modelyard: str
    made: datetime
    installation: str
    streams: dict[str, snapshots.Json]

    def messages(self, stream: str) -> int:
        return int(self.streams[stream]["state"]["messages"])


async def back_up(settings: Settings, path: Path) -> BackupManifest:
    """Services may keep running. The file has mode 0600, and is written atomically."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".backup-") as scratch:
            draft = Path(scratch, path.name)
            draft.touch(0o600)
            async with _connected(settings) as broker:
                manifest = await _write(broker, draft)
            draft.replace(path)
    except OSError as error:
        raise OperatorError(
            "backup_failed", f"Cannot write {path}: {error.strerror}.", "Choose another path."
        ) from None
    return manifest


async def _write(broker: Broker, path: Path) -> BackupManifest:
    for spec in catalog.ALL:
        await broker.bucket(spec).declare()
    manifest = BackupManifest(
        format=_FORMAT, modelyard=__version__, made=datetime.now(UTC), installation=broker.installation, streams={}
    )
    with ZipFile(path, "w") as archive:
        for stream in STREAMS:
            with archive.open(stream, "w", force_zip64=True) as file:
                manifest.streams[stream] = await snapshots.save(broker.client, stream, file)
        archive.writestr(_MANIFEST, manifest.model_dump_json(indent=1))
    return manifest


def examine(path: Path) -> BackupManifest:
    """Reads the whole file, so that a damaged one is refused before anything is touched."""
    hint = "Give a file that `modelyard backup` wrote."
    try:
        with ZipFile(path) as archive:
            manifest = BackupManifest.model_validate_json(archive.read(_MANIFEST))
            if damaged := archive.testzip() or next(iter(set(manifest.streams) - set(archive.namelist())), None):
                raise BadZipFile(f"{damaged} in it is damaged")
    except (OSError, BadZipFile, KeyError, ValidationError, zlib.error, NotImplementedError) as error:
        cause = f"it has no valid {_MANIFEST}" if isinstance(error, KeyError | ValidationError) else error
        raise OperatorError("backup_unreadable", f"Cannot read {path}: {cause}.", hint) from None
    if manifest.format > _FORMAT:
        message = f"{path} is from Modelyard {manifest.modelyard}, in a format that this version does not know."
        raise OperatorError("backup_unreadable", message, "Upgrade Modelyard.")
    return manifest


async def restore(settings: Settings, path: Path) -> BackupManifest:
    manifest = examine(path)
    async with _connected(settings) as broker:
        await _require_empty(broker, manifest)
        # Restore the installation's id first, so that a second attempt recognizes the data of the first.
        order = sorted(manifest.streams, key=lambda name: (name == topology.EVENTS, "installation" not in name))
        with ZipFile(path) as archive:
            for stream in order:
                with suppress(NotFoundError):
                    await broker.js.delete_stream(stream)
                with archive.open(stream) as file:
                    await snapshots.load(broker.client, manifest.streams[stream], file, settings.nats_replicas)
    return manifest


async def count_unreadable_tokens(settings: Settings, key: SecretStr | None) -> int:
    async with _connected(settings) as broker:
        rows = [
            *(await broker.bucket(catalog.TOKENS).items()).values(),
            *(await broker.bucket(catalog.CREDENTIALS).items()).values(),
            *(await broker.bucket(catalog.JUDGES).items()).values(),
        ]
    return sum(not TokenCipher(key).opens(row) for row in rows)


async def _require_empty(broker: Broker, manifest: BackupManifest) -> None:
    if services := sorted({worker.service for worker in (await broker.bucket(catalog.WORKERS).items()).values()}):
        message = f"Services are running on this NATS: {', '.join(services)}."
        hint = "Stop the services first. A service that was killed stays listed for 15 s."
        raise OperatorError("restore_refused", message, hint)
    has_events = (await broker.js.stream_info(topology.EVENTS)).state.messages
    has_secrets = await broker.bucket(catalog.KEYS).items() or await broker.bucket(catalog.CREDENTIALS).items()
    has_more = has_secrets or await broker.bucket(catalog.JUDGES).items() or (await broker.battles.extent()).messages
    if has_events or (has_more and broker.installation != manifest.installation):
        hint = "Restore into an empty NATS, or on one machine into a new MODELYARD_HOME."
        raise OperatorError("restore_refused", "This NATS holds an installation, which would be lost.", hint)


@asynccontextmanager
async def _connected(settings: Settings) -> AsyncIterator[Broker]:
    """Unlike a service, a command gives up when NATS is unavailable."""
    faults = [OperatorError("broker_unavailable", "NATS is not answering.", "Check MODELYARD_NATS_URL.")]
    try:
        async with asyncio.timeout(_MAX_WAIT) as waiting, connect(settings, faults.append) as broker:
            waiting.reschedule(None)
            yield broker
    except BrokerError as error:
        raise topology.jetstream_error(error) from None
    except TimeoutError:
        raise faults[-1] from None
