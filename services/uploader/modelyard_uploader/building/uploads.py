"""The service's calls to the store while it builds one artifact. Every call blocks."""

import json

from modelyard.artifacts.manifest import MANIFEST_NAME, Manifest, StoredFile
from modelyard.artifacts.s3 import store_errors
from modelyard.artifacts.store import OpenUpload, Store
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.errors import TransientError
from modelyard_uploader.building.shard_task import Destination, FinishedShard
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

    def resume(self, layouts: list[ShardLayout]) -> dict[str, FinishedShard]:
        """The shards that an earlier attempt finished. Its unfinished uploads are removed."""
        store, ref = self._store, self._ref
        store.remove(ref, MANIFEST_NAME)
        for upload in store.open_uploads():
            if upload.artifact == ref:
                store.abort(upload)
        sizes = store.files(ref)
        whole = [layout.name for layout in layouts if sizes.get(layout.name) == layout.size]
        markers = {name: store.get(ref, _MARKERS + name) for name in whole}
        return {name: FinishedShard.model_validate_json(marker) for name, marker in markers.items() if marker}

    def begin(self, name: str) -> Destination:
        access, key = self._store.access, self._store.prefix(self._ref) + name
        with store_errors(access):
            upload_id = self._store.client.create_multipart_upload(Bucket=access.bucket, Key=key)["UploadId"]
        self._open[name] = OpenUpload(self._ref, key, upload_id)
        return Destination(access, key, upload_id)

    def complete(self, shard: FinishedShard) -> None:
        upload = self._open[shard.file.name]
        with store_errors(self._store.access):
            self._store.client.complete_multipart_upload(
                Bucket=self._store.access.bucket,
                Key=upload.key,
                UploadId=upload.upload_id,
                MultipartUpload={"Parts": [{"PartNumber": n, "ETag": etag} for n, etag in enumerate(shard.etags, 1)]},
            )
        del self._open[shard.file.name]
        self._store.put(self._ref, _MARKERS + shard.file.name, shard.model_dump_json().encode())

    def abort(self) -> None:
        while self._open:
            self._store.abort(self._open.popitem()[1])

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


def drop_markers(store: Store, ref: ArtifactRef) -> None:
    for name in store.files(ref):
        if name.startswith(_MARKERS):
            store.remove(ref, name)
