"""The service's calls to the store while it builds one artifact. Every call blocks."""

import json
from contextlib import suppress

from botocore.exceptions import ClientError

from modelyard.artifacts.manifest import MANIFEST_NAME, Manifest, StoredFile
from modelyard.artifacts.s3 import error_code, store_errors
from modelyard.artifacts.store import OpenUpload, Store
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.errors import TransientError
from modelyard_uploader.building.shard_task import Destination, FinishedShard, Progress
from modelyard_uploader.planning.layout import ShardLayout
from modelyard_uploader.planning.schemes import Scheme

_MARKERS = "finished/"


def is_whole(store: Store, ref: ArtifactRef) -> bool:
    try:
        manifest = store.manifest(ref)
    except ValueError:
        return False
    sizes = store.files(ref) if manifest else {}
    return manifest is not None and all(sizes.get(file.name) == file.size for file in manifest.files)


class Uploads:
    def __init__(self, store: Store, ref: ArtifactRef) -> None:
        self._store = store
        self._ref = ref
        self._open: dict[str, OpenUpload] = {}
        self._resumed: dict[str, Progress] = {}

    def resume(self, layouts: list[ShardLayout]) -> dict[str, FinishedShard]:
        """The shards that an earlier attempt finished. Its unfinished uploads are removed, unless they can go on."""
        store, ref = self._store, self._ref
        store.remove(ref, MANIFEST_NAME)
        sizes = store.files(ref)
        whole = [layout.name for layout in layouts if sizes.get(layout.name) == layout.size]
        markers = {name: store.get(ref, _MARKERS + name) for name in whole}
        finished = {name: FinishedShard.model_validate_json(marker) for name, marker in markers.items() if marker}
        unfinished = {store.prefix(ref) + layout.name: layout.name for layout in layouts if layout.name not in finished}
        for upload in store.open_uploads():
            if (name := unfinished.get(upload.key)) and (progress := self._progress_of(name, upload)):
                self._open[name], self._resumed[name] = upload, progress
            elif upload.artifact == ref:
                store.abort(upload)
        return finished

    def begin(self, name: str) -> Destination:
        access, key = self._store.access, self._store.prefix(self._ref) + name
        if name not in self._open:
            with store_errors(access):
                upload_id = self._store.client.create_multipart_upload(Bucket=access.bucket, Key=key)["UploadId"]
            self._open[name] = OpenUpload(self._ref, key, upload_id)
        progress_key = self._store.prefix(self._ref) + _progress_name(name)
        return Destination(access, key, self._open[name].upload_id, progress_key, self._resumed.pop(name, None))

    def complete(self, shard: FinishedShard) -> None:
        upload = self._open[shard.file.name]
        with store_errors(self._store.access):
            try:
                self._store.client.complete_multipart_upload(
                    Bucket=self._store.access.bucket,
                    Key=upload.key,
                    UploadId=upload.upload_id,
                    MultipartUpload={"Parts": [{"PartNumber": n, "ETag": tag} for n, tag in enumerate(shard.etags, 1)]},
                )
            except ClientError as error:
                # A stalled uploader has replaced a part, or the store has lost one.
                if error_code(error) == "InvalidPart":
                    self.discard(shard.file.name)
                raise
        del self._open[shard.file.name]
        self._store.put(self._ref, _MARKERS + shard.file.name, shard.model_dump_json().encode())

    def discard(self, name: str) -> None:
        """The next attempt makes this shard from its beginning."""
        self._store.abort(self._open.pop(name))

    def abort(self) -> None:
        """Uploads with saved progress stay for the next attempt. If none comes, the reaper deletes the artifact."""
        for name, upload in list(self._open.items()):
            if not self._progress_of(name, upload):
                self.discard(name)

    def _progress_of(self, name: str, upload: OpenUpload) -> Progress | None:
        # Another release may have saved it in another form.
        with suppress(ValueError):
            progress = Progress.model_validate_json(self._store.get(self._ref, _progress_name(name)) or b"")
            return progress if progress.sent.upload_id == upload.upload_id else None
        return None

    def verify(self, layout: ShardLayout, scheme: Scheme | None) -> int:
        """Reads the stored header back, and returns how many matrices are quantized in it."""
        with store_errors(self._store.access):
            stored = self._store.client.get_object(
                Bucket=self._store.access.bucket,
                Key=self._store.prefix(self._ref) + layout.name,
                Range=f"bytes=8-{len(layout.header) - 1}",
            )["Body"].read()
        if stored != layout.header[8:]:
            self._store.remove(self._ref, layout.name)
            message = f"{layout.name} in the store differs from what was uploaded."
            raise TransientError("artifact_corrupt", message, "If this continues, check the store's log.")
        entries = json.loads(stored)
        quantized = [step.name for step in layout.shard.steps if step.quantizable]
        for name in quantized:
            values = entries.get(f"{name}_packed") or entries[name]
            if scheme is None or values["dtype"] not in ("F8_E4M3", "I8", "I32") or f"{name}_scale" not in entries:
                raise RuntimeError(f"{name} should be quantized, but is stored as {values['dtype']}")
        return len(quantized)

    def seal(self, shards: list[StoredFile], documents: dict[str, bytes]) -> None:
        files = [self._store.put(self._ref, name, body) for name, body in documents.items()]
        self._store.put_manifest(self._ref, Manifest(files=sorted(files + shards, key=lambda file: file.name)))
        drop_markers(self._store, self._ref)


def _progress_name(name: str) -> str:
    return f"{_MARKERS}{name}.progress"


def drop_markers(store: Store, ref: ArtifactRef) -> None:
    for name in store.files(ref):
        if name.startswith(_MARKERS):
            store.remove(ref, name)
