"""A model that has passed its check outlasts whatever goes wrong around it."""

import asyncio
import json
import os
import shutil
import signal
import sys

import aiohttp
import pytest

from modelyard.artifacts.s3 import S3Access
from modelyard.broker.rpc.sweep import SWEEP_SUBJECT, SweepReport, SweepRequest
from modelyard.broker.streams import topology
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.engine_client import EngineClient
from modelyard.runtimes.local.runtime import stop_every_engine
from tests.support import samples
from tests.support.ports import held_port
from tests.support.samples import weighing
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


async def restart(installation, name, **options):
    """Serves the model, and then stops its engines as `modelyard down` does."""
    async with installation.services("deployer", "reaper"):
        await installation.serve(name, **options)
        await installation.condition(name, 1)
    stop_every_engine(installation.settings.home)
    await installation.buckets.conditions.delete(name)


async def is_answering(installation, name, starts):
    await eventually(lambda: len(installation.orders.starts(name)) == starts)
    port = installation.orders.starts(name)[-1]["arguments"]
    port = port[port.index("--port") + 1]

    async def published():
        return f"http://127.0.0.1:{port}" in (await installation.buckets.endpoints.get(name)).urls

    await eventually(published)


@pytest.mark.parametrize("is_recorded", [True, False], ids=["location recorded", "from format 1"])
async def test_a_mistyped_bucket_is_named_creates_nothing_and_ends_no_model(installation, is_recorded):
    await restart(installation, "a", artifact_uri=f"s3://{installation.settings.s3_bucket}/x/")
    row = await installation.buckets.installation.get("only")
    assert installation.settings.s3_bucket in row.store
    await installation.buckets.installation.put("only", row.model_copy(update={} if is_recorded else {"store": None}))
    typo = f"{installation.settings.s3_bucket}-typo"

    async with installation.services("deployer", "reaper", s3_bucket=typo) as services:
        deployer = next(service for service in services if service.name == "deployer")
        await eventually(lambda: deployer.health.problem and deployer.health.problem.code == "wrong_bucket")
        assert installation.settings.s3_bucket in deployer.health.problem.message
        # From its cached files.
        await is_answering(installation, "a", starts=2)
        shutil.rmtree(installation.settings.home / "cache")
        stop_every_engine(installation.settings.home)
        assert typo in (await installation.condition("a", 0, "artifact_missing")).alert.message
    buckets = S3Access.of(installation.settings).client().list_buckets()["Buckets"]
    assert typo not in [bucket["Name"] for bucket in buckets]

    async with installation.services("deployer"):
        await installation.condition("a", 1)


async def test_a_copy_of_the_bucket_is_accepted_in_its_place(installation):
    await restart(installation, "a")
    s3, old = installation.store.client, installation.settings.s3_bucket
    s3.create_bucket(Bucket=f"{old}-copy")
    for found in s3.list_objects_v2(Bucket=old)["Contents"]:
        s3.copy_object(Bucket=f"{old}-copy", Key=found["Key"], CopySource={"Bucket": old, "Key": found["Key"]})
    async with installation.services("deployer", s3_bucket=f"{old}-copy"):
        await installation.serve("b", artifact="a")


async def test_a_broken_driver_raises_an_alert_and_moves_nothing_to_the_cpu(installation, two_gpus):
    await restart(installation, "a", size=weighing(2))
    working = two_gpus.read_text()
    two_gpus.write_text("#!/bin/sh\necho 'Failed to initialize NVML: Driver/library version mismatch'; exit 18\n")
    async with installation.services("deployer"):
        assert "nvidia-smi" in (await installation.condition("a", 0, "gpu_unavailable")).alert.hint
        assert (await installation.buckets.hardware.get("only")).has_gpus
        assert len(installation.orders.starts("a")) == 1
        two_gpus.write_text(working)
        await installation.condition("a", 1)
    assert installation.orders.starts("a")[-1]["environment"] == {"CUDA_VISIBLE_DEVICES": "GPU-aaa"}


async def test_a_submission_waits_for_a_driver_that_is_new_enough(installation, two_gpus):
    working = two_gpus.read_text()
    two_gpus.write_text(working.replace("580.65.06", "550.54.15"))
    await installation.upload("a", size=weighing(2))
    async with installation.services("deployer") as [deployer]:
        await eventually(lambda: deployer.health.problem.code == "gpu_too_old")
        assert not installation.orders.starts("a")
        two_gpus.write_text(working)
        await installation.event("a", ev.Deployed)


async def test_too_little_memory_and_an_engine_that_no_longer_starts_end_no_model(installation):
    await restart(installation, "a")
    async with installation.services("deployer", engine_memory=2**20):
        await installation.condition("a", 0, "model_too_big")
    installation.orders.give("a", "crash", "error: unrecognized arguments: --max-modle-len")
    async with installation.services("deployer", max_restarts=0):
        await eventually(lambda: len(installation.orders.starts("a")) >= 4)
        assert "max-modle-len" in (await installation.condition("a", 0, "engine_crashed")).alert.message
        installation.orders.lift("a", "crash")
        await installation.condition("a", 1)


async def test_a_model_that_crashes_while_it_serves_fails_unless_an_alias_names_it(installation):
    orders = installation.orders
    async with installation.services("deployer", max_restarts=0):
        for name in ("aliased", "plain"):
            await installation.serve(name)
            await installation.condition(name, 1)
        await installation.buckets.aliases.move("prod", await installation.broker.events.state("aliased"))
        for name in ("aliased", "plain"):
            os.kill(*orders.running(name), signal.SIGSEGV)
        assert (await installation.event("plain", ev.Failed)).code == "engine_crash_loop"
        await is_answering(installation, "aliased", starts=2)
        await installation.condition("aliased", 1)


async def test_supervision_goes_on_while_the_store_is_down(installation):
    async with installation.services("deployer"):
        await installation.serve("a", replicas=2)
    await installation.upload("newcomer")
    async with installation.services("deployer", s3_endpoint=f"http://127.0.0.1:{held_port()}") as [deployer]:
        await eventually(lambda: deployer.health.problem.code == "store_unreachable")
        os.kill(installation.orders.running("a")[0], signal.SIGKILL)
        await is_answering(installation, "a", starts=3)
        await installation.condition("a", 2)
        assert len((await installation.buckets.endpoints.get("a")).urls) == 2
    assert (await installation.broker.events.state("newcomer")).due == "deploy"


@pytest.mark.parametrize("how", ["SIGSTOP", "stuck"])
async def test_a_hung_engine_is_replaced(installation, monkeypatch, how):
    monkeypatch.setattr("modelyard_deployer.replica_watch._ROUND", 0.3)
    # Answering /metrics this often is itself enough work to look like computing.
    monkeypatch.setattr("modelyard_deployer.replica_watch._COMPUTING", 0.5)
    async with installation.services("deployer", max_restarts=0):
        await installation.serve("a")
        [pid] = installation.orders.running("a")
        os.kill(pid, signal.SIGSTOP) if how == "SIGSTOP" else installation.orders.give("a", "stuck", str(pid))
        await installation.logged("a", "makes no progress")
        await is_answering(installation, "a", starts=2)
    assert pid not in installation.orders.running("a")


async def test_a_busy_engine_is_not_taken_for_a_hung_one(installation, monkeypatch):
    monkeypatch.setattr("modelyard_deployer.replica_watch._ROUND", 0.5)
    orders = installation.orders
    async with installation.services("deployer", chat_timeout=1):
        await installation.serve("a")
        orders.give("a", "busy")
        # Twice the rounds that a hung engine gets.
        await eventually(lambda: orders.scrapes("a") >= 8 or len(orders.starts("a")) > 1)
    assert (len(orders.starts("a")), orders.probes("a") >= 1) == (1, True)


async def test_a_waiter_that_cannot_fit_beside_production_holds_up_nobody_and_says_what_it_needs(
    installation, two_gpus
):
    async def explained():
        progress = await installation.broker.journal.progress("large")
        return progress and "can become free beside prod-model" in progress.detail and progress.detail

    async with installation.services("deployer", overtake_limit=0):
        await installation.serve("prod-model", size=weighing(6))
        await installation.buckets.aliases.move("prod", await installation.broker.events.state("prod-model"))
        await installation.upload("large", size=weighing(30))
        assert "It needs 2 shares of" in await eventually(explained)
        await installation.override("prod-model", replicas=2)
        await asyncio.gather(installation.serve("small", size=weighing(1)), installation.condition("prod-model", 2))
    assert installation.orders.starts("large") == []


async def test_a_newer_releases_submission_is_left_to_its_workers_and_stops_no_sweep(installation):
    broker, body = installation.broker, {"schema_version": ev.SCHEMA_VERSION + 1, "source": {"repo": "a/b"}}
    await broker.js.publish("modelyard.submitted.newer", json.dumps(body).encode())
    await broker.events.append("newer", samples.uploaded())
    await broker.js.publish("modelyard.submitted.newer-serving", json.dumps(body).encode())
    for event in samples.serving()[1:]:
        await broker.events.append("newer-serving", event)
    async with installation.services("deployer", "reaper"):
        await installation.serve("ours")
        answer = await broker.client.request(SWEEP_SUBJECT, SweepRequest().model_dump_json().encode(), 60)
        assert SweepReport.model_validate_json(answer.data).problems == []
        assert (await broker.js.consumer_info(topology.EVENTS, "deploy")).num_ack_pending >= 1
        assert [(await broker.events.state(name)).status for name in ("newer", "newer-serving")] == [
            "pending",
            "deployed",
        ]
        await installation.tear_down("newer")
    assert installation.orders.starts("newer") == []


async def test_a_pods_hook_returns_only_when_its_engine_is_idle(installation):
    pod = samples.manifest_of()["Deployment"]["spec"]["template"]["spec"]
    script = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][-1]
    assert pod["terminationGracePeriodSeconds"] > installation.settings.chat_timeout
    async with installation.services("deployer"):
        await installation.serve("a")
    [url], orders = (await installation.buckets.endpoints.get("a")).urls, installation.orders
    orders.give("a", "hang")
    async with aiohttp.ClientSession() as session:
        chat = asyncio.create_task(EngineClient(session, url, "a").complete([1, 2], GenerationParams(), timeout=60))
        await eventually(lambda: orders.chats_by_pid("a"))
        script = script.replace("8000", url.rpartition(":")[2]).replace("sleep(5)", "sleep(0)")
        hook = await asyncio.create_subprocess_exec(sys.executable, "-c", script)
        await eventually(lambda: orders.scrapes("a") >= 2)
        assert hook.returncode is None
        orders.lift("a", "hang")
        await chat
    assert await hook.wait() == 0
