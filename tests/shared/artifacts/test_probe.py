"""The probe against the published policies, on a MinIO that enforces them."""

import re
from dataclasses import replace

import boto3
import pytest

from modelyard.artifacts.probe import probe
from modelyard.artifacts.s3 import ACTIONS, S3Access
from modelyard.artifacts.store import Store
from modelyard.errors import OperatorError
from modelyard.settings import Settings
from tests.support.policies import allowed_by, new_bucket, role
from tests.support.s3_listing import keys_in
from tests.support.samples import manifest_of
from tests.support.servers import minio_server
from tests.support.stack import REPOSITORY


@pytest.fixture
def owner(minio):
    return new_bucket(minio)


@pytest.fixture
def acting_as(owner, monkeypatch):
    session = boto3.Session()
    monkeypatch.setattr("modelyard.artifacts.s3._session", lambda: session)

    def access(name, without=None):
        session._session.set_credentials(*role(owner, name, without).values())
        return replace(owner, access_key=None, secret_key=None)

    return access


def test_a_bucket_is_not_taken_to_hold_the_uploads_of_another(owner, minio):
    other, key = new_bucket(minio), "x/0000000000000000/1/model.safetensors"
    other.client().create_multipart_upload(Bucket=other.bucket, Key=key)
    assert (keys_in(owner), keys_in(other)) == ([], [key])
    assert [len(Store(access, "x").open_uploads()) for access in (owner, other)] == [0, 1]


def test_the_services_policy_allows_exactly_the_requests_in_the_source(owner):
    files = [file for part in ("shared", "services", "cli") for file in (REPOSITORY / part).rglob("*.py")]
    words = {word for file in files for word in re.findall(r'(?:client\.|paginator\(")(\w+)', file.read_text())}
    requests = {name for method, name in owner.client().meta.method_to_api_mapping.items() if method in words}
    # `download_file` begins with a HeadObject. The policy is for a bucket that exists.
    assert (requests | {"HeadObject"}) - {"CreateBucket"} == set(ACTIONS)
    assert sorted(set(ACTIONS.values())) == allowed_by("services")


@pytest.mark.parametrize(("name", "writes"), [("services", True), ("engines", False)])
def test_a_probe_passes_under_the_policy_and_names_any_action_that_is_taken_away(owner, acting_as, name, writes):
    probe(acting_as(name), "x", write=writes, multipart=writes)
    for action in allowed_by(name):
        with pytest.raises(OperatorError) as refusal:
            probe(acting_as(name, without=action), "x", write=writes, multipart=writes)
        assert (refusal.value.code, refusal.value.hint.split(",")[0]) == ("store_denied", f"Allow {action}")
    assert keys_in(owner) == []


def test_those_who_write_only_datasets_need_no_multipart_uploads(acting_as):
    assert probe(acting_as("services", without="s3:ListBucketMultipartUploads"), "x", write=True)


def test_an_engine_can_neither_write_nor_read_a_dataset(owner, acting_as):
    owner.client().put_object(Bucket=owner.bucket, Key="x/datasets/a/examples", Body=b"private")
    client = acting_as("engines").client()
    with pytest.raises(client.exceptions.ClientError, match="AccessDenied"):
        client.get_object(Bucket=owner.bucket, Key="x/datasets/a/examples")
    with pytest.raises(client.exceptions.ClientError, match="AccessDenied"):
        client.put_object(Bucket=owner.bucket, Key="x/a/1/config.json", Body=b"{}")


def test_a_bucket_that_the_services_may_not_create_is_named_as_missing(owner, acting_as):
    access = acting_as("services")
    owner.client().delete_bucket(Bucket=owner.bucket)
    with pytest.raises(OperatorError) as refusal:
        probe(access, "x", write=True)
    assert refusal.value.hint.startswith("The bucket does not exist")


def test_pods_get_the_region_that_the_store_led_the_deployer_to(tmp_path):
    server = minio_server(tmp_path)
    server.launch.environment["MINIO_SITE_REGION"] = "eu-west-1"
    with server:
        owner = new_bucket(server, region="eu-west-1")
        for configured in (None, "us-west-2"):
            store = Store(replace(owner, region=configured), "x")
            store.probe(write=False)
            [engine] = manifest_of(store=store.access)["Deployment"]["spec"]["template"]["spec"]["containers"]
            assert [one["value"] for one in engine["env"] if one["name"].endswith("_REGION")] == ["eu-west-1"] * 2


def test_the_region_may_come_from_the_variable_that_eks_sets(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    assert [S3Access.of(Settings(s3_region=given)).region for given in (None, "auto")] == ["eu-north-1", "auto"]
