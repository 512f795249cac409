import os
import signal

import pytest

from modelyard.artifacts.manifest import MANIFEST_NAME
from modelyard.domain.submissions import events as ev
from modelyard.runtimes.local.runtime import stop_every_engine
from tests.support.buckets import Buckets
from tests.support.samples import weighing
from tests.support.waiting import eventually


def flag(start, name):
    return start["arguments"][start["arguments"].index(name) + 1]


async def serves_from_start(installation, name, number):
    async def published():
        starts, endpoints = installation.orders.starts(name), await Buckets(installation.broker).endpoints.get(name)
        return len(starts) == number and endpoints.urls == [f"http://127.0.0.1:{flag(starts[-1], '--port')}"]

    await eventually(published)


async def test_ready_means_that_a_completion_came_back(installation, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("MODELYARD_S3_SECRET_KEY", "secret")
    async with installation.services("deployer"):
        await installation.upload("a")
        deployed = await installation.event("a", ev.Deployed)
    [start], [request] = installation.orders.starts("a"), installation.orders.requests("a")
    assert (deployed.runtime, deployed.engine_version, deployed.gpu_counts) == ("process", "0.0", {})
    assert (request["model"], request["n"], flag(start, "--max-model-len")) == ("a", 8, "1088")
    assert start["environment"] == {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    ("order", "code", "cause"),
    [
        ("crash", "engine_crashed", "ValueError: bad tensor"),
        ("broken", "engine_not_ready", "scripted failure"),
        ("slow", "engine_not_ready", "loading weights"),
    ],
)
async def test_an_engine_that_cannot_serve_fails_with_its_output_and_leaves_nothing(installation, order, code, cause):
    installation.orders.give("a", order, "ValueError: bad tensor")
    async with installation.services("deployer", "reaper", start_timeout=3 if order == "slow" else 600):
        await installation.upload("a")
        failed = await installation.event("a", ev.Failed)
        await installation.nothing_remains()
    assert (failed.stage, failed.code, cause in failed.message) == ("deploy", code, True)
    assert len(installation.orders.starts("a")) == 1


async def test_an_artifact_without_its_manifest_is_not_served(installation):
    installation.store.remove(await installation.upload("a"), MANIFEST_NAME)
    async with installation.services("deployer"):
        assert (await installation.event("a", ev.Failed)).code == "artifact_missing"
    assert installation.orders.starts("a") == []


async def test_an_engine_outlives_its_deployer_and_is_adopted(installation):
    installation.orders.give("a", "slow")
    async with installation.services("deployer"):
        await installation.upload("a")
        pids = await eventually(lambda: installation.orders.running("a"))
    installation.orders.lift("a", "slow")
    async with installation.services("deployer"):
        await installation.event("a", ev.Deployed)
    assert installation.orders.running("a") == pids
    assert len(installation.orders.starts("a")) == 1


async def test_an_engine_is_started_again_until_it_has_crashed_too_often(installation):
    async with installation.services("deployer", max_restarts=1):
        await installation.upload("a")
        await installation.event("a", ev.Deployed)
        # As when the stack goes down, which is no crash.
        stop_every_engine(installation.settings.home)
        await serves_from_start(installation, "a", 2)
        os.kill(*installation.orders.running("a"), signal.SIGKILL)
        await serves_from_start(installation, "a", 3)
        os.kill(*installation.orders.running("a"), signal.SIGKILL)
        failed = await installation.event("a", ev.Failed)
    assert failed.code == "engine_crash_loop"
    assert "killed by signal 9" in failed.message


async def test_replicas_are_separate_engines_and_only_a_dead_one_is_replaced(installation):
    async with installation.services("deployer"):
        await installation.upload("a", replicas=2)
        await installation.event("a", ev.Deployed)
        killed, spared = installation.orders.running("a")
        os.kill(killed, signal.SIGKILL)
        await eventually(lambda: len(installation.orders.starts("a")) == 3)
        assert len(installation.orders.running("a")) == 2
        assert spared in installation.orders.running("a")


async def test_engines_share_a_gpu_by_their_sizes_and_the_rest_wait_for_room(installation, two_gpus):
    orders = installation.orders
    async with installation.services("deployer", "reaper"):
        for name, gib in (("small", 2), ("medium", 8)):
            await installation.upload(name, size=weighing(gib))
            assert (await installation.event(name, ev.Deployed)).gpu_counts == {"NVIDIA L4": 1}
        [small], [medium] = orders.starts("small"), orders.starts("medium")
        assert small["environment"] == medium["environment"] == {"CUDA_VISIBLE_DEVICES": "GPU-aaa"}
        shares = [float(flag(start, "--gpu-memory-utilization")) for start in (small, medium)]
        assert 2 / 24 < shares[0] < 8 / 24 < shares[1] < 0.92 - shares[0]

        await installation.upload("large", size=weighing(30))
        waiting = await eventually(lambda: installation.broker.journal.progress("large"))
        assert (waiting.activity, orders.starts("large")) == ("waiting", [])
        assert "2 shares of" in waiting.detail
        assert "In use by small, medium" in waiting.detail

        for name in ("small", "medium"):
            await installation.tear_down(name)
        assert (await installation.event("large", ev.Deployed)).gpu_counts == {"NVIDIA L4": 2}
        assert flag(orders.starts("large")[0], "--tensor-parallel-size") == "2"

        await installation.upload("huge", size=weighing(60))
        assert (await installation.event("huge", ev.Failed)).code == "model_too_big"


async def test_scaling_keeps_the_replicas_that_stay_and_gives_room_back(installation, two_gpus):
    orders = installation.orders
    async with installation.services("deployer"):
        await installation.upload("a", size=weighing(12))
        await installation.condition("a", 1)
        [first] = orders.running("a")
        await installation.override("a", replicas=3)
        assert "2 of 3 replicas serve" in (await installation.condition("a", 2, "no_room")).alert.message
        await installation.upload("b", size=weighing(12))
        await eventually(lambda: installation.broker.journal.progress("b"))
        assert orders.starts("b") == []
        await installation.override("a", replicas=1)
        await installation.event("b", ev.Deployed)
        await installation.condition("a", 1)
        assert orders.running("a") == [first]


async def test_a_pinned_model_that_keeps_crashing_raises_an_alert_and_comes_back(installation):
    orders = installation.orders
    async with installation.services("deployer", max_restarts=0, max_attempts=1):
        await installation.upload("a")
        await installation.override("a", pinned=True)
        await installation.condition("a", 1)
        orders.give("a", "crash", "ValueError: bad tensor")
        os.kill(*orders.running("a"), signal.SIGKILL)
        await eventually(lambda: len(orders.starts("a")) >= 4)
        assert "bad tensor" in (await installation.condition("a", 0, "engine_crashed")).alert.message
        orders.lift("a", "crash")
        await installation.condition("a", 1)


async def test_a_missing_engine_is_the_operators_fault(installation):
    await installation.upload("a")
    async with installation.services("deployer", vllm_command="/no/such/vllm") as [deployer]:
        await eventually(lambda: deployer.health.problem.code == "engine_missing")
    assert (await installation.broker.events.state("a")).due == "deploy"
    async with installation.services("deployer", max_attempts=1):
        await installation.event("a", ev.Deployed)
