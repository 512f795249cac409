"""A model in one large file: its ranges and parts move in parallel, and a new attempt goes on in its middle."""

import hashlib
import os
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.domain.submissions import events as ev
from modelyard_uploader import resources
from modelyard_uploader.building import pieces, sha256, shard, writers
from modelyard_uploader.building.shard_task import Method, Progress, ShardTask
from modelyard_uploader.building.uploads import Uploads
from modelyard_uploader.inspection.examine import examine
from modelyard_uploader.planning.layout import lay_out
from modelyard_uploader.planning.schemes import Scheme
from modelyard_uploader.sources import ranges
from modelyard_uploader.sources.access import Access
from modelyard_uploader.sources.checkpoint import locate
from modelyard_uploader.sources.hub import HubRepo
from modelyard_uploader.sources.hub_errors import Token
from tests.support.models import load_weights, save_weights, tiny_llama
from tests.support.waiting import eventually, wait_for
from tests.uploader.test_checkpoints import same_weights
from tests.uploader.test_faults import children, markers

MIB = 2**20
SMALL_RANGE = 2**16
REF = ev.ArtifactRef(address="0" * 16, generation=1)


@pytest.fixture
def remote(hub, tmp_path, monkeypatch):
    """A private file of twenty ranges and a bit, and its content."""
    monkeypatch.setattr(ranges, "RANGE", SMALL_RANGE)
    (tmp_path / "model.bin").write_bytes(content := os.urandom(20 * SMALL_RANGE + 5))
    hub.add("owner/model", tmp_path, token="secret")
    hub.largest_whole = SMALL_RANGE
    file = HubRepo.open("owner/model", "main", Token("secret", "a token", "submitted")).listing().files["model.bin"]
    hub.requests.clear()
    return file, content


def ranges_asked(hub):
    return [one for one in hub.requests if one.is_weights and one.span != (0, 1)]


def test_ranges_run_only_so_far_ahead_and_ask_the_hub_once(hub, remote):
    file, content = remote
    chunks = file.chunks(connections=4)
    first = next(chunks)
    wait_for(lambda: len(ranges_asked(hub)) >= 4)
    assert sorted(one.span[0] for one in ranges_asked(hub)) == [n * SMALL_RANGE for n in range(4)]
    assert first + b"".join(chunks) == content
    assert hub.weight_bytes == len(content) + 1
    assert len({one.port for one in ranges_asked(hub)}) <= 4
    assert [one.method for one in hub.requests if one.authorization or not one.is_weights] == ["HEAD"]


def test_a_slow_link_gets_all_the_connections_and_no_more(hub, remote):
    file, content = remote
    hub.connection_rate = 5 * SMALL_RANGE
    assert b"".join(file.chunks(0, 13 * SMALL_RANGE, connections=6)) == content[: 13 * SMALL_RANGE]
    assert 4 < len({one.port for one in ranges_asked(hub)}) <= 6


def test_one_connection_also_asks_for_a_bounded_range(remote):
    file, content = remote
    assert b"".join(file.chunks()) == content


def test_ranges_outlast_an_expired_link_and_a_busy_file_server(hub, remote):
    file, content = remote
    chunks = file.chunks(7, patient=True, connections=4)
    first = next(chunks)
    hub.signature += 1
    hub.fail("/cdn/", 503, times=2)
    assert first + b"".join(chunks) == content[7:]


def test_a_mirror_without_ranges_sends_the_file_on_one_connection(hub, remote):
    file, content = remote
    hub.ignores_ranges = True
    assert b"".join(file.chunks(7, connections=4)) == content[7:]
    assert len(ranges_asked(hub)) == 1


@given(st.binary(max_size=200), st.binary(max_size=200))
def test_a_saved_hash_goes_on_as_if_it_had_not_stopped(before, after):
    first = sha256.Sha256()
    first.update(before)
    assert first.hexdigest() == hashlib.sha256(before).hexdigest()
    second = sha256.Sha256(first.state())
    second.update(memoryview(after))
    assert second.hexdigest() == hashlib.sha256(before + after).hexdigest()
    assert not sha256.can_restore(b"\xff" * len(first.state()))


def test_without_openssl_the_hash_is_right_but_cannot_be_restored(monkeypatch):
    state = sha256.Sha256().state()
    monkeypatch.setattr(sha256, "_openssl", lambda: None)
    digest = sha256.Sha256()
    digest.update(b"weights")
    assert (digest.hexdigest(), sha256.can_restore(state)) == (hashlib.sha256(b"weights").hexdigest(), False)


class Bucket:
    """Keeps every progress that is saved, and takes parts far smaller than S3 would."""

    def __init__(self, together=1):
        self.parts, self.saved, self._together, self._arrived = {}, [], together, []

    def upload_part(self, PartNumber, Body, **_):
        self._arrived.append(PartNumber)
        if len(self._arrived) < self._together:
            wait_for(lambda: len(self._arrived) >= self._together, what="parts in parallel")
        self.parts[PartNumber] = bytes(Body)
        return {"ETag": hashlib.sha256(Body).hexdigest()}

    def put_object(self, Body, **_):
        self.saved.append(Progress.model_validate_json(Body))

    @property
    def content(self):
        return b"".join(part for _, part in sorted(self.parts.items()))


@pytest.mark.parametrize("scheme", [None, Scheme("fp8"), pytest.param(Scheme("w4a16", 128), marks=pytest.mark.slow)])
def test_going_on_from_any_saved_progress_gives_the_same_bytes(scheme, hub, store, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 4096)
    monkeypatch.setattr(writers, "_PART", 30_011)
    folder = tiny_llama(tmp_path / "tied", tie_word_embeddings=True, num_hidden_layers=1)
    weights = load_weights(folder)
    save_weights(folder, weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()})
    hub.add("owner/model", folder)
    _, contents = examine(locate(Access("ann", None, {}, [], False, None), "owner/model"), tmp_path)
    (layout,) = lay_out(contents.shards, scheme)
    destination = Uploads(store, REF).begin(layout.name)

    def convert(bucket, threads, progress=None):
        monkeypatch.setattr(writers, "_client", lambda _: bucket)
        hub.requests.clear()
        reported = []
        to, method = replace(destination, progress=progress), Method(True, (), threads, 4, 1)
        finished = shard.convert(ShardTask(layout, scheme, method, to, tmp_path, None, False), reported.append)
        assert sum(reported) == layout.shard.file.size
        return finished

    whole = convert(first := Bucket(together=4), threads=1)
    assert whole.file.sha256 == hashlib.sha256(first.content).hexdigest()
    assert (len(whole.tied_digests), len(set(whole.tied_digests)), bool(first.saved)) == (2, 1, True)
    # One save waits for the last, so a run from each one is what reaches them all.
    progress = first.saved[0]
    while progress:
        again = Bucket()
        again.parts = {n: first.parts[n] for n in range(1, len(progress.sent.etags) + 1)}
        assert (convert(again, 3, progress), again.content) == (whole, first.content)
        assert hub.weight_bytes == layout.shard.file.size - progress.source.position
        progress = again.saved[0] if again.saved else None

    assert convert(Bucket(), 1, first.saved[0].model_copy(update={"plan": "another release's"})) == whole
    assert hub.weight_bytes == layout.shard.file.size


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """One file of 50 MiB."""
    return tiny_llama(tmp_path_factory.mktemp("large"), vocab_size=100_000)


async def stopped_halfway(driver, large, monkeypatch):
    """The submission's id, once its progress is saved and its download is held."""
    monkeypatch.setattr(resources, "SAVE_EVERY", MIB)
    driver.hub.hold_weights(after=24 * MIB)
    submission_id = await driver.submit(driver.publish(large), quantization_mode="none")
    await eventually(lambda: driver.hub.held and markers(driver.store), timeout=120)
    return submission_id


async def assert_whole(driver, submission_id, large):
    assert same_weights(await driver.fetch(await driver.outcome(submission_id)), load_weights(large))
    assert (driver.store.open_uploads(), markers(driver.store)) == ([], [])


async def test_after_a_crash_the_stored_parts_are_not_fetched_again(uploader, large, monkeypatch):
    submission_id = await stopped_halfway(uploader, large, monkeypatch)
    children(uploader.fork_server)[0].kill()
    uploader.hub.release_weights()
    await assert_whole(uploader, submission_id, large)
    assert "Resuming model.safetensors at" in await uploader.log()
    assert uploader.hub.downloads == ["model.safetensors"]


@pytest.mark.slow
async def test_another_uploader_goes_on_where_one_was_stopped(driver, large, monkeypatch):
    async with driver.running(drain_timeout=0):
        submission_id = await stopped_halfway(driver, large, monkeypatch)
    driver.hub.release_weights()
    async with driver.running():
        await assert_whole(driver, submission_id, large)
    assert driver.hub.downloads == ["model.safetensors"]


@pytest.mark.slow
async def test_damage_from_before_a_crash_is_found_after_it(uploader, large, monkeypatch):
    uploader.hub.corrupt("/cdn/", asked="bytes=0-", damage=b"\x01" * 4)
    submission_id = await stopped_halfway(uploader, large, monkeypatch)
    children(uploader.fork_server)[0].kill()
    uploader.hub.release_weights()
    await assert_whole(uploader, submission_id, large)
    log = await uploader.log()
    assert log.index("Resuming") < log.index("arrived with other contents")


@pytest.mark.slow
async def test_a_stored_part_that_was_replaced_has_the_file_made_again(uploader, large, monkeypatch):
    submission_id = await stopped_halfway(uploader, large, monkeypatch)
    (upload,) = uploader.store.open_uploads()
    to = {"Bucket": uploader.store.access.bucket, "Key": upload.key, "UploadId": upload.upload_id}
    uploader.store.client.upload_part(**to, PartNumber=1, Body=bytes(8 * MIB))
    uploader.hub.release_weights()
    await assert_whole(uploader, submission_id, large)
    assert uploader.hub.downloads == ["model.safetensors"] * 2
