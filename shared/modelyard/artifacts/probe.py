"""Tests the store at start-up, so that a wrong setting stops a worker instead of failing submissions."""

import uuid
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError

from modelyard.artifacts.s3 import Addressing, S3Access, error_code, store_errors
from modelyard.errors import ModelyardError, OperatorError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


def probe(access: S3Access, installation: str, write: bool) -> S3Access:
    """List, and with `write` create the bucket, put, get and delete. Returns the access that worked."""
    usual: list[Addressing] = ["path", "virtual"] if access.endpoint else ["virtual", "path"]
    errors: list[ModelyardError] = []
    for style in [access.addressing] if access.addressing else usual:
        candidate = replace(access, addressing=style)
        try:
            with store_errors(candidate):
                _try(candidate.client(attempts=1), access.bucket, f"{installation}/probe/", write)
        except ModelyardError as error:
            errors.append(error)
        except ValueError as error:
            raise OperatorError("invalid_setting", str(error), "MODELYARD_S3_ENDPOINT should be a URL.") from error
        else:
            return candidate
    # A credentials error is more useful than an addressing error. Either way, the operator has to fix it.
    cause = next((error for error in errors if error.code == "store_denied"), errors[0])
    raise OperatorError(cause.code, cause.message, cause.hint)


def _try(client: "S3Client", bucket: str, prefix: str, write: bool) -> None:
    try:
        client.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)
    except ClientError as error:
        if error_code(error) != "NoSuchBucket":
            raise
        if write:
            _create_bucket(client, bucket)
    if not write:
        return
    key, body = prefix + uuid.uuid4().hex, b"modelyard"
    client.put_object(Bucket=bucket, Key=key, Body=body)
    try:
        read = client.get_object(Bucket=bucket, Key=key)["Body"].read()
        listed = client.list_objects_v2(Bucket=bucket, Prefix=key).get("Contents", [])
    finally:
        client.delete_object(Bucket=bucket, Key=key)
    if read != body or not listed:
        raise OperatorError(
            "store_refused",
            f"The store did not return an object that was just written to bucket {bucket!r}.",
            "Modelyard needs a store whose reads and listings show every finished write.",
        )


def _create_bucket(client: "S3Client", bucket: str) -> None:
    region = client.meta.region_name
    place: Any = {} if region == "us-east-1" else {"CreateBucketConfiguration": {"LocationConstraint": region}}
    try:
        client.create_bucket(Bucket=bucket, **place)
    except ClientError as error:
        # Another worker created it first. If someone else owns the bucket, the next put fails.
        if error_code(error) not in ("BucketAlreadyOwnedByYou", "BucketAlreadyExists"):
            raise
