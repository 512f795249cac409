"""The artifact store and its cache, on two implementations of S3."""

import asyncio
import http.client
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from modelyard.artifacts.cache import Cache
from modelyard.artifacts.manifest import MANIFEST_NAME, Manifest
from modelyard.artifacts.s3 import S3Access
from modelyard.artifacts.store import Store
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.errors import OperatorError, SubmissionError, TransientError
from modelyard.settings import Settings
from tests.chaos.proxy import Proxy
from tests.support.ports import held_port
from tests.support.samples import REF
from tests.support.seaweed import seaweed_server
from tests.support.servers import minio_server

TENTH = ArtifactRef(address=REF.address, generation=10)


@pytest.fixture(scope="module", params=["minio", pytest.param("seaweedfs", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    if request.param == "minio":
        yield request.getfixturevalue("minio")
    else:
        with seaweed_server(tmp_path_factory.mktemp("seaweed")) as seaweed:
            yield seaweed


@pytest.fixture(scope="module")
def access(server):
    return S3Access.of(Settings(s3_bucket=f"test-{uuid.uuid4().hex[:12]}", **server.settings))


def probed(access, installation):
    store = Store(replace(access, addressing=None), installation)
    store.probe(write=True, multipart=True)
    return store


@pytest.fixture
def store(access):
    return probed(access, f"{uuid.uuid4().hex[:8]}-x-v1")


def put_artifact(store, ref=REF):
    files = [store.put(ref, "config.json", b"{}"), store.put(ref, "sub/weights", bytes(range(256)) * 4000)]
    store.put_manifest(ref, Manifest(files=files))
    return files


def test_a_probe_makes_the_bucket_and_leaves_nothing_in_it(access):
    store = probed(replace(access, bucket=f"new-{uuid.uuid4().hex[:8]}"), "x")
    assert store.access.addressing == "path"
    assert not store.client.list_objects_v2(Bucket=store.access.bucket).get("Contents")


def test_wrong_credentials_and_a_store_that_is_down_are_the_operators_faults(access):
    for change, code in [
        ({"secret_key": "wrong"}, "store_denied"),
        ({"endpoint": f"http://127.0.0.1:{held_port()}"}, "store_unreachable"),
    ]:
        with pytest.raises(OperatorError) as caught:
            probed(replace(access, **change), "x")
        assert (caught.value.code, "MODELYARD_S3" in caught.value.hint) == (code, True)


@pytest.mark.slow
def test_deleting_over_a_thousand_keys_spares_longer_prefixes_beside_them(store):
    neighbour = probed(store.access, store.installation + "0")
    put_artifact(store, TENTH)
    put_artifact(neighbour)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: store.put(REF, f"shard-{number}", b"x"), range(1005)))
    assert (len(store.files(REF)), store.sizes()[REF]) == (1005, 1005)
    store.delete(REF)
    assert (list(store.sizes()), list(neighbour.sizes())) == ([TENTH], [REF])
    assert len(store.files(TENTH)) == len(neighbour.files(REF)) == 3


def test_deleting_takes_the_manifest_first_and_open_uploads_too(store):
    put_artifact(store)
    neighbour = probed(store.access, store.installation + "0")
    for owner, ref in ((store, REF), (store, TENTH), (neighbour, REF)):
        owner.client.create_multipart_upload(Bucket=store.access.bucket, Key=owner.prefix(ref) + "half")
    deleted = []
    store.client.meta.events.register(
        "provide-client-params.s3.DeleteObject", lambda params, **_: deleted.append(params["Key"])
    )
    store.delete(REF)
    assert deleted[0].endswith(MANIFEST_NAME)
    assert [upload.artifact for upload in store.open_uploads()] == [TENTH]
    assert [upload.artifact for upload in neighbour.open_uploads()] == [REF]


@pytest.mark.parametrize("server", ["minio"], indirect=True)
def test_an_upload_that_minio_lists_but_that_no_longer_exists_is_not_open(store):
    where = {"Bucket": store.access.bucket, "Key": store.prefix(REF) + "half"}
    gone = {"Key": where["Key"], "UploadId": store.client.create_multipart_upload(**where)["UploadId"]}
    store.client.abort_multipart_upload(**where | gone)
    store.client.meta.events.register(
        "after-call.s3.ListMultipartUploads", lambda parsed, **_: parsed.setdefault("Uploads", []).append(gone)
    )
    assert store.open_uploads() == []


async def test_the_cache_fetches_once_and_never_serves_without_a_manifest(store, tmp_path):
    files, cache, seen = put_artifact(store), Cache(tmp_path, store), []
    first, second = await asyncio.gather(*(cache.fetch(REF, lambda *counts: seen.append(counts)) for _ in range(2)))
    total = sum(file.size for file in files)
    assert (first, seen[-1]) == (second, (total, total))
    store.remove(REF, "sub/weights")
    assert (await cache.fetch(REF, lambda *_: None) / "sub/weights").read_bytes() == bytes(range(256)) * 4000
    store.remove(REF, MANIFEST_NAME)
    with pytest.raises(SubmissionError, match=MANIFEST_NAME):
        await cache.fetch(REF, lambda *_: None)
    assert cache.artifacts() == [REF]
    cache.evict(REF)
    assert list(tmp_path.iterdir()) == []


async def test_a_file_with_another_hash_is_not_cached(store, tmp_path):
    put_artifact(store)
    store.put(REF, "config.json", b"[]")
    with pytest.raises(TransientError, match=r"config\.json does not have the hash"):
        await Cache(tmp_path, store).fetch(REF, lambda *_: None)
    assert not list(tmp_path.glob("*/files/config.json"))


def test_a_store_that_refuses_path_style_just_works(tmp_path, monkeypatch):
    """A real MinIO that knows its domain, behind a proxy that answers as such stores do."""
    backend = minio_server(tmp_path)
    backend.launch.environment["MINIO_DOMAIN"] = "store.test"
    backend_port = int(backend.settings["s3_endpoint"].rpartition(":")[2])

    class Proxy(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers["Host"].startswith("store.test"):
                status, answer = 403, b"<Error><Code>PathStyleRequestNotAllowed</Code></Error>"
            else:
                connection = http.client.HTTPConnection("127.0.0.1", backend_port)
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                status, answer = response.status, response.read()
                connection.close()
            self.send_response(status)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_PUT = do_POST = do_DELETE = relay

        def log_message(self, *_):
            pass

    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **named: resolve("127.0.0.1", *rest, **named))
    monkeypatch.setenv("no_proxy", "*")
    with backend, ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        access = S3Access.of(Settings(**backend.settings | {"s3_endpoint": f"http://store.test:{proxy.server_port}"}))
        try:
            with pytest.raises(OperatorError, match="PathStyleRequestNotAllowed"):
                Store(access, "x").probe(write=True)
            writer = probed(access, "x")
            put_artifact(writer)
            reader = Store(replace(access, addressing=None), "x")
            reader.probe(write=False)
            assert (writer.access.addressing, reader.get(REF, "config.json")) == ("virtual", b"{}")
        finally:
            proxy.shutdown()


async def test_a_download_that_keeps_being_cut_is_the_stores_fault_and_no_bug(store, tmp_path):
    file, proxy = store.put(REF, "weights", bytes(2**20)), Proxy(store.access.endpoint)
    await proxy.set("cut")
    behind = Store(replace(store.access, endpoint=proxy.url), store.installation)
    with pytest.raises(TransientError) as failure:
        await asyncio.to_thread(behind.download, REF, file, tmp_path / "copy", lambda _: None)
    await proxy.set("away")
    assert failure.value.code == "store_busy"
