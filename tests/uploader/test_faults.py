"""A flaky Hub, a cancelled job, and processes that die."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from email.utils import formatdate

import psutil
import pytest

from modelyard.domain.submissions import events as ev
from modelyard.errors import OperatorError, TransientError
from modelyard_uploader.sources.folder import Folder
from modelyard_uploader.sources.hub import HubRepo
from modelyard_uploader.subprocesses.fork_client import ForkServer
from tests.support.models import load_weights
from tests.support.processes import is_alive
from tests.support.waiting import eventually
from tests.uploader.test_checkpoints import same_weights

LAST = "model-00003-of-00003.safetensors"
SERVE = """
import asyncio
from modelyard.settings import Settings
from modelyard.workers.service import serve
from modelyard_uploader.service import setup
asyncio.run(serve("uploader", setup, Settings()))
"""


def children(fork_server):
    return psutil.Process(fork_server.pid).children()


def markers(store):
    return [name for ref in store.sizes() for name in store.files(ref) if name.startswith("finished/")]


async def assert_copied(uploader, submission_id, llama):
    uploaded = await uploader.outcome(submission_id)
    assert same_weights(await uploader.fetch(uploaded), load_weights(llama))
    assert (uploader.store.open_uploads(), markers(uploader.store)) == ([], [])


async def test_a_cut_or_throttled_download_goes_on_without_a_new_attempt(uploader, llama):
    uploader.hub.hold_weights(LAST)
    uploader.hub.cut(LAST)
    submission_id = await uploader.submit(uploader.publish(llama), quantization_mode="none")
    await eventually(lambda: uploader.hub.held)
    uploader.hub.fail(LAST, 429, headers={"Retry-After": 1})
    uploader.hub.release_weights()
    await assert_copied(uploader, submission_id, llama)
    assert "Attempt" not in await uploader.log()
    throttled, after, _ = [request for request in uploader.hub.requests if LAST in request.path][-3:]
    assert after.at - throttled.at >= 1


def test_a_long_download_resumes_where_it_was_cut(hub, tmp_path):
    content = os.urandom(5 * 2**20)
    (tmp_path / "model.bin").write_bytes(content)
    hub.add("owner/model", tmp_path)
    hub.cut()
    file = HubRepo.open("owner/model", "main", None).listing().files["model.bin"]
    assert b"".join(file.chunks(patient=True)) == content
    assert hub.weight_bytes <= len(content) + 2**20


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"Retry-After": 120},
        lambda: {"Retry-After": formatdate(time.time() + 120, usegmt=True)},
        lambda: {"RateLimit": '"api";r=0;t=120'},
    ],
    ids=["seconds", "date", "RateLimit"],
)
def test_the_hubs_wait_is_read_however_it_is_stated(hub, headers):
    hub.fail("/api/", 429, headers=headers())
    with pytest.raises(TransientError) as raised:
        HubRepo.open("owner/model", "main", None)
    assert (raised.value.code, len(hub.requests)) == ("hub_busy", 1)
    assert 100 < raised.value.retry_after <= 120


async def test_the_hubs_wait_passes_from_a_child_to_the_worker_loop(uploader, llama):
    uploader.hub.fail("tokenizer.json", 429, headers={"Retry-After": 120})
    await uploader.submit(uploader.publish(llama))

    async def is_announced():
        return "again in 120 s" in await uploader.log()

    await eventually(is_announced)


@pytest.mark.parametrize("file", [LAST, "generation_config.json"])
async def test_a_damaged_download_is_tried_again_and_not_blamed_on_the_model(uploader, llama, file):
    # The damage makes the last weights NaN.
    uploader.hub.corrupt(file)
    await assert_copied(uploader, await uploader.submit(uploader.publish(llama), quantization_mode="none"), llama)
    assert f"{file} arrived with other contents" in await uploader.log()


def test_a_folder_that_changes_while_it_is_read_is_noticed(llama):
    file = Folder.open(str(llama), None).listing().files[LAST]
    with (llama / LAST).open("ab") as growing:
        growing.write(b"more")
    with pytest.raises(TransientError, match="changed while"):
        list(file.chunks())


async def test_no_more_shards_move_at_once_than_the_setting_allows_and_a_cancel_leaves_nothing(uploader, llama):
    uploader.hub.hold_weights()
    submission_id = await uploader.submit(uploader.publish(llama))
    await eventually(lambda: len(uploader.hub.downloads) == 2)
    assert len(children(uploader.fork_server)) == len(uploader.store.open_uploads()) == 2
    await uploader.broker.events.append(submission_id, ev.TeardownRequested())

    async def has_stopped():
        return "no longer wanted" in await uploader.log()

    await eventually(has_stopped)
    assert (children(uploader.fork_server), uploader.store.open_uploads(), uploader.store.sizes()) == ([], [], {})
    assert (len(uploader.hub.downloads), list((uploader.settings.home / "scratch").iterdir())) == (2, [])


async def test_a_child_killed_for_memory_is_named_as_the_cause_and_the_service_goes_on(driver, llama):
    async with driver.running(max_attempts=1, upload_shards=1):
        driver.hub.hold_weights()
        submission_id = await driver.submit(driver.publish(llama))
        await eventually(lambda: driver.hub.held)
        children(driver.fork_server)[0].kill()
        assert (await driver.outcome(submission_id)).code == "out_of_memory"
        driver.hub.release_weights()
        await driver.upload("owner/model")


async def test_a_failed_allocation_is_out_of_memory_too(fork_server):
    with pytest.raises(TransientError, match="could not allocate"):
        await fork_server.run(bytearray, 2**60)


@pytest.mark.slow
async def test_children_end_with_the_warm_parent_and_it_is_started_again():
    fork_server = ForkServer()
    try:
        async with fork_server.child() as child:
            process = await child.call(os.getpid)
            call = asyncio.ensure_future(child.call(time.sleep, 600))
            psutil.Process(fork_server.pid).kill()
            with pytest.raises(TransientError, match="with its parent"):
                await call
        await eventually(lambda: not is_alive(process) and not is_alive(fork_server.pid))
        assert await fork_server.run(os.getppid) == fork_server.pid
    finally:
        fork_server.close()


async def test_libraries_that_do_not_import_are_the_operators_fault(monkeypatch, tmp_path):
    (tmp_path / "transformers.py").write_text("raise ImportError('broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with closing(ForkServer()) as fork_server, pytest.raises(OperatorError, match="cannot load"):
        await fork_server.run(os.getpid)


async def test_scratch_space_that_cannot_be_written_is_the_operators_fault(driver, llama):
    async with driver.running(scratch_dir=llama / "config.json"):
        reply = await driver.ask(driver.publish(llama))
    assert (b"MODELYARD_SCRATCH_DIR" in reply.data, reply.headers) == (True, {"Modelyard-Fault": "1"})


@contextmanager
def uploader_process(settings, *servers):
    own = {"HOME": settings.home, "S3_BUCKET": settings.s3_bucket, "LEASE": 600, "UPLOAD_SHARDS": 3}
    variables = {f"MODELYARD_{name}": str(value) for name, value in own.items()}
    for server in servers:
        variables |= server.variables
    with subprocess.Popen([sys.executable, "-c", SERVE], env=os.environ | variables) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


@pytest.mark.slow
async def test_after_kill_9_nothing_runs_on_and_finished_shards_are_not_done_again(driver, llama, nats, minio, clock):
    driver.hub.hold_weights(LAST)
    submission_id = await driver.submit(driver.publish(llama), quantization_mode="none")
    with uploader_process(driver.settings, nats, minio) as process:
        await eventually(lambda: driver.hub.held and len(markers(driver.store)) == 2, timeout=120)
        descendants = process.children(recursive=True)
    assert len(descendants) >= 2
    await eventually(lambda: not any(is_alive(descendant.pid) for descendant in descendants))
    scratch = driver.settings.home / "scratch"
    assert driver.store.open_uploads()
    assert list(scratch.iterdir())

    driver.hub.release_weights()
    driver.hub.requests.clear()
    # Past the end of the dead uploader's lease.
    clock.advance(3600)
    async with driver.running():
        await assert_copied(driver, submission_id, llama)
    assert (driver.hub.downloads, list(scratch.iterdir())) == ([LAST], [])


@pytest.mark.slow
async def test_an_outage_of_the_whole_hub_costs_no_attempt_until_its_time_is_up(driver, llama, clock):
    async def waits(name):
        return "The Hub is unavailable" in await driver.log(name)

    repo = driver.publish(llama)
    driver.hub.fail("", 503, times=10_000)
    async with driver.running(max_attempts=1):
        doomed = await driver.submit(repo)
        await eventually(lambda: waits(doomed))
        clock.advance(3600)
        failed = await driver.outcome(doomed)
        assert (failed.code, "Gave up after waiting 36" in failed.message) == ("hub_busy", True)

        patient = await driver.submit(repo, quantization_mode="none")
        await eventually(lambda: waits(patient))
        driver.hub.recover()
        await assert_copied(driver, patient, llama)

        # One repo's trouble is no outage.
        driver.hub.fail("/owner/model/", 503, times=10_000)
        assert "Gave up after 1 attempts" in (await driver.outcome(await driver.submit(repo))).message
