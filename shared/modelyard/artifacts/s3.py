"""A boto3 client that works with any S3 server, and the translation of its errors into Modelyard's."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Literal

import boto3
from boto3.exceptions import RetriesExceededError
from botocore import exceptions
from botocore.config import Config

from modelyard.errors import OperatorError, TransientError
from modelyard.settings import Settings

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

Addressing = Literal["path", "virtual"]

_SESSION_LOCK = threading.Lock()
_DENIED = {"AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "403"}
ACTIONS = {
    "GetObject": "s3:GetObject",
    "HeadObject": "s3:GetObject",
    "ListObjectsV2": "s3:ListBucket",
    "PutObject": "s3:PutObject",
    "DeleteObject": "s3:DeleteObject",
    "CreateMultipartUpload": "s3:PutObject",
    "UploadPart": "s3:PutObject",
    "CompleteMultipartUpload": "s3:PutObject",
    "AbortMultipartUpload": "s3:AbortMultipartUpload",
    "ListParts": "s3:ListMultipartUploadParts",
    "ListMultipartUploads": "s3:ListBucketMultipartUploads",
}
"""For each request that Modelyard makes to its bucket, the action that a policy has to allow."""
_TRANSIENT = {"SlowDown", "RequestTimeout", "NoSuchUpload", "IncompleteBody", "BadDigest", "InvalidPart"}


@dataclass(frozen=True)
class S3Access:
    """All that it takes to reach the bucket. Plain data, so that it can be handed to a child process."""

    bucket: str
    endpoint: str | None = None
    region: str | None = None
    access_key: str | None = None
    secret_key: str | None = field(default=None, repr=False)
    addressing: Addressing | None = None
    """None until a probe has found it."""
    connections: int = 16
    uses_node_role: bool = False
    """Whether the machine's metadata service may be asked for credentials, if there are no others."""

    @classmethod
    def of(cls, settings: Settings, connections: int = 16) -> "S3Access":
        return cls(
            bucket=settings.s3_bucket,
            endpoint=settings.s3_endpoint
            or os.environ.get("AWS_ENDPOINT_URL_S3")
            or os.environ.get("AWS_ENDPOINT_URL"),
            # boto3 reads only AWS_DEFAULT_REGION.
            region=settings.s3_region or os.environ.get("AWS_REGION"),
            access_key=settings.s3_access_key,
            secret_key=settings.s3_secret_key.get_secret_value() if settings.s3_secret_key else None,
            addressing=None if settings.s3_addressing == "auto" else settings.s3_addressing,
            connections=connections,
            uses_node_role=os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true",
        )

    def client(self, attempts: int = 3) -> "S3Client":
        config = Config(
            s3={"addressing_style": self.addressing or "auto"},
            max_pool_connections=self.connections,
            connect_timeout=5,
            retries={"mode": "standard", "total_max_attempts": attempts},
            # boto3's default checksums break many S3-compatible stores. The manifest has each file's SHA-256.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with _SESSION_LOCK:
            session = _session()
            return session.client(
                "s3",
                endpoint_url=self.endpoint,
                region_name=self.region or session.region_name or "us-east-1",
                aws_access_key_id=self.access_key,
                aws_secret_access_key=self.secret_key,
                config=config,
            )


@cache
def _session() -> boto3.Session:
    """Shared, because each takes 0.1 s to read S3's description. Unlike its clients, it is not thread-safe."""
    return boto3.Session()


def error_code(error: exceptions.ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def is_denied(error: exceptions.ClientError) -> bool:
    return error_code(error) in _DENIED


def _denied_hint(error: exceptions.ClientError) -> str:
    keys = "MODELYARD_S3_ACCESS_KEY and MODELYARD_S3_SECRET_KEY (or AWS_*)"
    if error_code(error) in ("AccessDenied", "403"):
        if error.operation_name == "CreateBucket":
            return "The bucket does not exist. Create it, or correct MODELYARD_S3_BUCKET."
        if action := ACTIONS.get(error.operation_name):
            return f"Allow {action}, as infra/s3/services-policy.json does, or check {keys}."
    return f"Check {keys}, and the bucket's policy."


@contextmanager
def store_errors(access: S3Access) -> Iterator[None]:
    """Turn boto3's errors into OperatorError, or into TransientError if the store is busy or a request broke off."""
    where = f"bucket {access.bucket!r} at {access.endpoint or 'AWS'}"
    try:
        yield
    except exceptions.ClientError as error:
        code, status = error_code(error), error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        message = f"The store answered {code} to {error.operation_name} on {where}."
        if is_denied(error):
            raise OperatorError("store_denied", message, _denied_hint(error)) from error
        if status == 507:
            raise OperatorError("disk_full", message, "Free space on the store's disk.") from error
        if code in _TRANSIENT or status in (429, 500, 502, 503, 504):
            raise TransientError("store_busy", message, "If this continues, check the store's log.") from error
        hint = "Check MODELYARD_S3_BUCKET, MODELYARD_S3_REGION and the store's free space."
        raise OperatorError("store_refused", message, hint) from error
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
        hint = "Set MODELYARD_S3_ACCESS_KEY and MODELYARD_S3_SECRET_KEY, or AWS_*."
        raise OperatorError("store_denied", f"There are no credentials for {where}.", hint) from error
    except (exceptions.ConnectionError, exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
        hint = "Check that the store is running, and that MODELYARD_S3_ENDPOINT is correct."
        raise OperatorError("store_unreachable", f"Cannot reach {where}: {error}", hint) from error
    except (exceptions.BotoCoreError, RetriesExceededError) as error:
        hint = "If this continues, check the network and the store's log."
        raise TransientError("store_busy", f"A request to {where} was interrupted: {error}", hint) from error
