"""Tests the store at start-up, so that a wrong setting stops a worker instead of failing submissions."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError

from modelyard.artifacts.s3 import Addressing, S3Access, error_code, is_denied, store_errors
from modelyard.errors import ModelyardError, OperatorError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_BODY = b"modelyard"
_SCOPE = re.compile(rb"/\d{8}/([^/]+)/s3/aws4_request")


def probe(access: S3Access, installation: str, write: bool, multipart: bool = False) -> S3Access:
    """Lists and gets. `write` also creates the bucket, puts and deletes, and `multipart` tries an upload in parts.

    Returns the access with the addressing style and the region that worked.
    """
    key = f"{installation}/probe/{uuid.uuid4().hex}"
    usual: list[Addressing] = ["path", "virtual"] if access.endpoint else ["virtual", "path"]
    errors: list[ModelyardError] = []
    for style in [access.addressing] if access.addressing else usual:
        candidate = replace(access, addressing=style)
        try:
            with store_errors(candidate):
                region = _try(candidate.client(attempts=1), access.bucket, key, write, multipart)
        except ModelyardError as error:
            errors.append(error)
        except ValueError as error:
            raise OperatorError("invalid_setting", str(error), "MODELYARD_S3_ENDPOINT should be a URL.") from error
        else:
            return replace(candidate, region=region)
    # A credentials error is more useful than an addressing error. Either way, the operator has to fix it.
    cause = next((error for error in errors if error.code == "store_denied"), errors[0])
    raise OperatorError(cause.code, cause.message, cause.hint)


def _try(client: "S3Client", bucket: str, key: str, write: bool, multipart: bool) -> str:
    """Returns the region that the store accepted."""
    signatures: list[bytes] = []
    client.meta.events.register(
        "before-send.s3", lambda request, **_: signatures.append(request.headers.get("Authorization", b""))
    )
    try:
        client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
    except ClientError as error:
        if error_code(error) != "NoSuchBucket":
            raise
        if write:
            _create_bucket(client, bucket)
    # boto3 follows the store to the bucket's region without saying so. vLLM's streamer has to be told.
    scope = _SCOPE.search(signatures[-1])
    with _only_denial():
        client.get_object(Bucket=bucket, Key=key)
    if write:
        _try_object(client, bucket, key)
    if multipart:
        _try_multipart(client, bucket, key)
    return scope[1].decode() if scope else client.meta.region_name


def _try_object(client: "S3Client", bucket: str, key: str) -> None:
    # A failed probe is repeated, so it must not create what it may not remove.
    with _only_denial():
        client.delete_object(Bucket=bucket, Key=key)
    client.put_object(Bucket=bucket, Key=key, Body=_BODY)
    try:
        read = client.get_object(Bucket=bucket, Key=key)["Body"].read()
        listed = client.list_objects_v2(Bucket=bucket, Prefix=key).get("Contents", [])
    finally:
        client.delete_object(Bucket=bucket, Key=key)
    if read != _BODY or not listed:
        raise OperatorError(
            "store_refused",
            f"The store did not return an object that was just written to bucket {bucket!r}.",
            "Modelyard needs a store whose reads and listings show every finished write.",
        )


def _try_multipart(client: "S3Client", bucket: str, key: str) -> None:
    # Without a prefix, as `Store` lists them.
    client.list_multipart_uploads(Bucket=bucket, MaxUploads=1)
    with _only_denial():
        client.abort_multipart_upload(Bucket=bucket, Key=key, UploadId="none")
    upload_id = client.create_multipart_upload(Bucket=bucket, Key=key)["UploadId"]
    try:
        client.upload_part(Bucket=bucket, Key=key, UploadId=upload_id, PartNumber=1, Body=_BODY)
        client.list_parts(Bucket=bucket, Key=key, UploadId=upload_id)
    finally:
        client.abort_multipart_upload(Bucket=bucket, Key=key, UploadId=upload_id)


@contextmanager
def _only_denial() -> Iterator[None]:
    """For a request about something that does not exist. Stores check the permission first."""
    try:
        yield
    except ClientError as error:
        if is_denied(error):
            raise


def _create_bucket(client: "S3Client", bucket: str) -> None:
    region = client.meta.region_name
    place: Any = {} if region == "us-east-1" else {"CreateBucketConfiguration": {"LocationConstraint": region}}
    try:
        client.create_bucket(Bucket=bucket, **place)
    except ClientError as error:
        # Another worker created it first. If someone else owns the bucket, the next put fails.
        if error_code(error) not in ("BucketAlreadyOwnedByYou", "BucketAlreadyExists"):
            raise
