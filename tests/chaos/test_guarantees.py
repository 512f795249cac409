import asyncio
import os
import shutil
import time

import pytest

from modelyard.domain.submissions import events as ev
from tests.chaos import repos
from tests.chaos.run import run
from tests.chaos.world import LEASE, open_world
from tests.support.buckets import Buckets
from tests.support.cluster import tools
from tests.support.models import tiny_llama
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.alone]
ONE_EACH = dict.fromkeys(("gateway", "uploader", "deployer", "checker", "reaper"), 1)
OUTAGE = float(os.environ.get("MODELYARD_TEST_OUTAGE", 3 * LEASE))


async def test_the_guarantees_hold_under_a_fault_of_each_kind(tmp_path):
    if not shutil.which("apt-get"):
        pytest.skip("the newest NATS is taken from Debian")
    await asyncio.to_thread(tools.NATS.fetch)
    async with open_world(tmp_path, tools.NATS.folder / "usr/sbin/nats-server", nodes=3) as world:
        report = await run(world, seed=1, submissions=30, fault_count=19, patience=240, say=print)
    assert report.violations == set()
    assert (report.struck.total(), report.outcomes["served"] >= 3, report.chats >= 50) == (19, True, True)
    assert min(report.joins, report.adapters, report.wakes, report.evaluations["done"]) >= 1


async def test_the_checks_fail_without_a_safeguard(tmp_path):
    async with open_world(tmp_path, counts=ONE_EACH, without=["unknown-kept", "chat-retry", "adapter-names"]) as world:
        report = await run(world, seed=1, submissions=6, fault_count=3, patience=60, only="production kill")
    assert {"3", "4", "6"} <= {line[0] for line in report.violations}


async def outcome(world, name):
    async def reached():
        state = await world.broker.events.state(name)
        return state.status != "pending" and state

    return await eventually(reached, timeout=200, what=f"the outcome of {name}")


async def test_a_job_that_kills_every_worker_fails_and_takes_no_other_with_it(tmp_path):
    async with open_world(tmp_path, counts=ONE_EACH | {"checker": 0}, MAX_ATTEMPTS=4) as world:
        world.hub.add(repos.GOOD[0], await asyncio.to_thread(tiny_llama, tmp_path / "model"))
        poison, beside = "chaos-model-0_v1", "chaos-model-0_v2"
        (world.traps / f"{poison}.poisons.check").touch()
        # Its check lasts until the poison's has killed the checker twice with both in hand.
        world.orders.give(beside, "hang")
        for _ in range(2):
            await asyncio.to_thread(world.clients[0].submit, {"model_repo": repos.GOOD[0], "dedicated": True})

        async def both_are_deployed():
            return all([(await world.broker.events.state(name)).get(ev.Deployed) for name in (poison, beside)])

        await eventually(both_are_deployed, timeout=200)
        world.start_workers({"checker": 1}, without=())
        leases = set()

        async def outlives_a_lease():
            claim = await Buckets(world.broker).claims.get("check", beside)
            leases.update([claim.until] if claim and claim.deaths == 2 else [])
            return leases and max(leases) > min(leases) + LEASE

        await eventually(outlives_a_lease, timeout=120)
        world.orders.lift(beside, "hang")
        failed = (await outcome(world, poison)).require(ev.Failed)
        assert (failed.stage, failed.code, "4 attempts" in failed.message) == ("check", "worker_died", True)
        assert (await outcome(world, beside)).status == "deployed"


@pytest.mark.timeout(OUTAGE + 900)
async def test_submissions_wait_out_the_stores_outage_and_go_through_by_themselves(tmp_path):
    # A single attempt, so that one spent on the outage would show.
    async with open_world(tmp_path, counts=ONE_EACH, MAX_ATTEMPTS=1, LEASE=30) as world:
        for seed, repo in enumerate(repos.GOOD[:3]):
            world.hub.add(repo, await asyncio.to_thread(tiny_llama, tmp_path / repo, seed=seed))
        world.hub.hold_weights()
        names = [await asyncio.to_thread(world.clients[0].submit, {"model_repo": repos.GOOD[0]})]
        await eventually(lambda: world.hub.held)
        world.minio.stop()
        world.hub.release_weights()
        ends = time.monotonic() + OUTAGE
        names += [await asyncio.to_thread(world.clients[0].submit, {"model_repo": repo}) for repo in repos.GOOD[1:3]]
        while time.monotonic() < ends:
            await asyncio.sleep(LEASE)
            records = [await asyncio.to_thread(world.clients[0].record, name) for name in names]
            assert [record["status"] for record in records] == ["pending"] * 3, records[0]["error"]
        assert all("store" in record["progress"]["detail"] for record in records), records[0]["progress"]
        await asyncio.to_thread(world.minio.start)
        assert [(await outcome(world, name)).status for name in names] == ["deployed"] * 3
        print(f"All three were deployed {time.monotonic() - ends:.0f} s after an outage of {OUTAGE:.0f} s")
