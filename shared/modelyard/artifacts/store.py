"""Artifacts in S3, under `<installation>/<address>/<generation>/`. Every call blocks: use a thread or a child."""

import hashlib
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError

from modelyard.artifacts.manifest import MANIFEST_NAME, Manifest, StoredFile
from modelyard.artifacts.probe import probe
from modelyard.artifacts.s3 import S3Access, error_code, store_errors
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.errors import SubmissionError, TransientError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

DATASETS = "datasets"
"""The folder beside the artifacts that holds what evaluations need."""
_ARTIFACT_KEY = re.compile(r"([0-9a-f]{16,64})/([1-9][0-9]*)/.*")
# The CRT client would ignore the endpoint and address AWS.
_TRANSFER = TransferConfig(multipart_chunksize=64 * 2**20, max_concurrency=4, preferred_transfer_client="classic")


class OpenUpload(NamedTuple):
    """A multipart upload that was neither completed nor aborted."""

    artifact: ArtifactRef
    key: str
    upload_id: str


def uri_of(bucket: str, installation: str, ref: ArtifactRef) -> str:
    return f"s3://{bucket}/{installation}/{ref}/"


class Store:
    def __init__(self, access: S3Access, installation: str) -> None:
        self.access = access
        self.installation = installation

    @cached_property
    def client(self) -> "S3Client":
        return self.access.client()

    def probe(self, *, write: bool, multipart: bool = False) -> None:
        """Raises OperatorError. The addressing style and the region that worked are kept."""
        found = probe(self.access, self.installation, write, multipart)
        if found != self.access:
            self.access = found
            self.client = found.client()

    def prefix(self, ref: ArtifactRef) -> str:
        # The closing slash keeps generation 1 from matching generation 10.
        return f"{self.installation}/{ref}/"

    def uri(self, ref: ArtifactRef) -> str:
        return uri_of(self.access.bucket, self.installation, ref)

    def put(self, ref: ArtifactRef, name: str, body: bytes) -> StoredFile:
        with store_errors(self.access):
            self.client.put_object(Bucket=self.access.bucket, Key=self.prefix(ref) + name, Body=body)
        return StoredFile(name=name, size=len(body), sha256=hashlib.sha256(body).hexdigest())

    def get(self, ref: ArtifactRef, name: str) -> bytes | None:
        with store_errors(self.access):
            try:
                return self.client.get_object(Bucket=self.access.bucket, Key=self.prefix(ref) + name)["Body"].read()
            except ClientError as error:
                if error_code(error) in ("NoSuchKey", "NoSuchBucket"):
                    return None
                raise

    def put_manifest(self, ref: ArtifactRef, manifest: Manifest) -> None:
        self.put(ref, MANIFEST_NAME, manifest.model_dump_json(indent=1).encode())

    def manifest(self, ref: ArtifactRef) -> Manifest | None:
        body = self.get(ref, MANIFEST_NAME)
        return None if body is None else Manifest.model_validate_json(body)

    def require_manifest(self, ref: ArtifactRef) -> Manifest:
        """An artifact without its manifest is never served."""
        manifest = self.manifest(ref)
        if manifest is None:
            raise self.missing(ref, MANIFEST_NAME)
        return manifest

    def missing(self, ref: ArtifactRef, name: str) -> SubmissionError:
        return SubmissionError(
            "artifact_missing",
            f"{self.uri(ref)}{name} is gone from the store.",
            "Something other than Modelyard deleted the file. Resubmit the model to store it again.",
        )

    def download(self, ref: ArtifactRef, file: StoredFile, to: Path, on_bytes: Callable[[int], None]) -> None:
        """Checks the manifest's hash. An exception from `on_bytes` stops the download."""
        with store_errors(self.access):
            try:
                key = self.prefix(ref) + file.name
                self.client.download_file(self.access.bucket, key, str(to), Callback=on_bytes, Config=_TRANSFER)
            except ClientError as error:
                if error_code(error) in ("404", "NoSuchKey"):
                    raise self.missing(ref, file.name) from error
                raise
        with to.open("rb") as copy:
            if hashlib.file_digest(copy, "sha256").hexdigest() != file.sha256:
                raise TransientError(
                    "artifact_corrupt",
                    f"{self.uri(ref)}{file.name} does not have the hash in the manifest.",
                    "If it happens again, delete that file from the store and resubmit.",
                )

    def files(self, ref: ArtifactRef) -> dict[str, int]:
        """The size of each object that is there, by name, whatever the manifest says."""
        prefix = self.prefix(ref)
        return {key.removeprefix(prefix): size for key, size in self.listed(prefix)}

    def sizes(self) -> dict[ArtifactRef, int]:
        """The bytes stored for each of this installation's artifacts, whole or not."""
        sizes: dict[ArtifactRef, int] = {}
        for key, size in self.listed(f"{self.installation}/"):
            if ref := self._artifact_of(key):
                sizes[ref] = sizes.get(ref, 0) + size
        return sizes

    def addresses(self) -> set[str]:
        """Those of this installation that have any object here."""
        return self.folders(f"{self.installation}/") - {DATASETS}

    def folders(self, prefix: str) -> set[str]:
        """The names of those right under the prefix. A missing bucket has none."""
        with store_errors(self.access):
            try:
                pages = self.client.get_paginator("list_objects_v2").paginate(
                    Bucket=self.access.bucket, Prefix=prefix, Delimiter="/"
                )
                return {one["Prefix"].split("/")[-2] for page in pages for one in page.get("CommonPrefixes", [])}
            except ClientError as error:
                if error_code(error) == "NoSuchBucket":
                    return set()
                raise

    def open_uploads(self) -> list[OpenUpload]:
        """MinIO also lists the uploads of its other buckets and, until it restarts, some that no longer exist."""
        return [upload for upload in self._listed_uploads() if self._exists(upload)]

    def _exists(self, upload: OpenUpload) -> bool:
        with store_errors(self.access):
            try:
                self.client.list_parts(Bucket=self.access.bucket, Key=upload.key, UploadId=upload.upload_id, MaxParts=1)
            except ClientError as error:
                return error_code(error) != "NoSuchUpload"
        return True

    def _listed_uploads(self) -> list[OpenUpload]:
        # Without a prefix: MinIO takes one only as a whole key.
        with store_errors(self.access):
            pages = self.client.get_paginator("list_multipart_uploads").paginate(Bucket=self.access.bucket)
            return [
                OpenUpload(ref, upload["Key"], upload["UploadId"])
                for page in pages
                for upload in page.get("Uploads", [])
                if (ref := self._artifact_of(upload["Key"]))
            ]

    def abort(self, upload: OpenUpload) -> None:
        with store_errors(self.access):
            try:
                self.client.abort_multipart_upload(Bucket=self.access.bucket, Key=upload.key, UploadId=upload.upload_id)
            except ClientError as error:
                if error_code(error) != "NoSuchUpload":
                    raise

    def remove(self, ref: ArtifactRef, name: str) -> None:
        with store_errors(self.access):
            self.client.delete_object(Bucket=self.access.bucket, Key=self.prefix(ref) + name)

    def delete(self, ref: ArtifactRef) -> None:
        self.remove(ref, MANIFEST_NAME)
        for upload in self._listed_uploads():
            if upload.artifact == ref:
                self.abort(upload)
        # One request a key: stores disagree about the checksum that DeleteObjects needs.
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: self.remove(ref, name), self.files(ref)))

    def listed(self, prefix: str) -> Iterator[tuple[str, int]]:
        with store_errors(self.access):
            for page in self.client.get_paginator("list_objects_v2").paginate(Bucket=self.access.bucket, Prefix=prefix):
                for found in page.get("Contents", []):
                    yield found["Key"], found["Size"]

    def _artifact_of(self, key: str) -> ArtifactRef | None:
        installation, _, rest = key.partition("/")
        match = _ARTIFACT_KEY.fullmatch(rest) if installation == self.installation else None
        return ArtifactRef(address=match[1], generation=int(match[2])) if match else None
