"""The published S3 policies, and credentials of a MinIO that have exactly their rights."""

import json
import uuid
from dataclasses import replace
from pathlib import Path

import boto3

from modelyard.artifacts.s3 import S3Access
from modelyard.settings import Settings

_FOLDER = Path(__file__).parents[2] / "infra" / "s3"


def policy(name, bucket, without=None):
    document = json.loads((_FOLDER / f"{name}-policy.json").read_text().replace("BUCKET", bucket))
    statements = [one | {"Action": [a for a in one["Action"] if a != without]} for one in document["Statement"]]
    return document | {"Statement": [one for one in statements if one["Action"]]}


def allowed_by(name):
    return sorted(a for one in policy(name, "any")["Statement"] if one["Effect"] == "Allow" for a in one["Action"])


def new_bucket(minio, **changes):
    """The access of its owner."""
    access = replace(S3Access.of(Settings(s3_bucket=f"test-{uuid.uuid4().hex[:12]}", **minio.settings)), **changes)
    access.client().create_bucket(Bucket=access.bucket)
    return access


def role(owner, name, without=None):
    """Temporary credentials, as a role's are, in AWS's variables."""
    keys = {"aws_access_key_id": owner.access_key, "aws_secret_access_key": owner.secret_key}
    sts = boto3.client("sts", endpoint_url=owner.endpoint, region_name=owner.region, **keys)
    rights = json.dumps(policy(name, owner.bucket, without))
    given = sts.assume_role(RoleArn="arn:minio:iam:::role/any", RoleSessionName=name, Policy=rights)["Credentials"]
    return {
        "AWS_ACCESS_KEY_ID": given["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": given["SecretAccessKey"],
        "AWS_SESSION_TOKEN": given["SessionToken"],
    }
