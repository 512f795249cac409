import asyncio

import pytest

from modelyard.artifacts.store import Store
from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.claims import Claim
from modelyard.broker.buckets.rows import SubmissionToken
from modelyard.broker.rpc.sweep import SWEEP_SUBJECT, SweepReport, SweepRequest
from modelyard.broker.streams import topology
from modelyard.domain.submissions import events as ev
from modelyard.runtimes.local.runtime import ProcessRuntime
from tests.support.buckets import Buckets
from tests.support.evaluations import Evaluating
from tests.support.ports import held_port
from tests.support.samples import REF, submitted
from tests.support.waiting import eventually


async def sweep(installation, **request):
    body = SweepRequest(**request).model_dump_json().encode()
    return SweepReport.model_validate_json((await installation.broker.client.request(SWEEP_SUBJECT, body, 60)).data)


@pytest.mark.parametrize(("order", "reached"), [("slow", None), ("hang", ev.Deployed), (None, ev.Checked)])
async def test_teardown_from_each_stage_leaves_nothing(installation, order, reached):
    installation.orders.give("a", order)
    async with installation.services("deployer", "checker", "reaper"):
        await installation.upload("a")
        await eventually(lambda: installation.orders.running("a"))
        if reached:
            await installation.event("a", reached)
        removed = (await installation.tear_down("a")).removed
        assert await installation.remains() == []
    assert any(thing.startswith("artifact s3://") for thing in removed)
    assert not (await installation.broker.events.state("a")).get(ev.Failed)


async def test_a_deployer_that_starts_an_engine_after_the_teardown_undoes_it(installation, monkeypatch):
    entered, resume, start = asyncio.Event(), asyncio.Event(), ProcessRuntime._start
    loop = asyncio.get_running_loop()

    def stalled_start(*arguments):
        loop.call_soon_threadsafe(entered.set)
        asyncio.run_coroutine_threadsafe(resume.wait(), loop).result()
        start(*arguments)

    monkeypatch.setattr(ProcessRuntime, "_start", stalled_start)
    async with installation.services("deployer", "reaper"):
        await installation.upload("a")
        await entered.wait()
        # As if its lease had run out while it was stalled.
        await Buckets(installation.broker).claims._bucket.delete("deploy/a")
        await installation.tear_down("a")
        resume.set()
        await eventually(lambda: list(installation.settings.home.glob("engines/*/lock")))
    assert await installation.remains() == []


async def test_a_failed_submission_is_cleaned_but_stays_failed_until_its_teardown(installation):
    broker = installation.broker
    await Buckets(broker).tokens.put("r", SubmissionToken(token="hf_secret", stored_at=2**40))
    await broker.events.append("a", submitted(request_id="r"))
    await Buckets(broker).artifacts.join(REF.address, "a")
    installation.store.put(REF, "half", b"x")
    installation.store.client.create_multipart_upload(
        Bucket=installation.store.access.bucket, Key=installation.store.prefix(REF) + "b"
    )
    async with installation.services("reaper", artifact_retention=3600):
        await broker.events.append("a", ev.Failed(code="nan_weights"))
        await installation.nothing_remains()
        assert (await broker.events.state("a")).status == "failed"
        await installation.tear_down("a")
    assert (await broker.events.state("a")).require(ev.Failed).code == "nan_weights"


async def test_an_artifact_stays_for_its_other_user_and_for_its_retention(installation):
    async with installation.services("deployer", "reaper"):
        ref = await installation.upload("a", artifact="same")
        await installation.upload("b", artifact="same")
        await installation.event("b", ev.Deployed)
        await installation.tear_down("a")
    async with installation.services("reaper", artifact_retention=3600):
        await installation.tear_down("b")
        assert (await sweep(installation)).chores == []
        assert installation.store.manifest(ref)
        assert len(await installation.remains()) == 2
    async with installation.services("reaper", artifact_retention=0):
        await installation.nothing_remains()
    assert (await installation.upload("c", artifact="same")).generation == 2


async def test_a_deactivated_submission_is_torn_down_by_the_sweep(installation):
    async with installation.services("deployer", "reaper", deactivation_grace=0, sweep_interval=0.1):
        await installation.upload("a")
        await installation.event("a", ev.Deployed)
        await installation.broker.events.append("a", ev.Deactivated())
        await installation.event("a", ev.TornDown)
    assert (await installation.event("a", ev.TeardownRequested)).by == "reaper"
    assert await installation.remains() == []


async def test_a_dry_run_changes_nothing_and_the_unknown_goes_only_on_request(installation):
    store, stranger = installation.store, Store(installation.store.access, "another-installation")
    async with installation.services("reaper"):
        # A deployer that went on would write rows of its own between the two looks.
        async with installation.services("deployer"):
            await installation.upload("a")
            await installation.event("a", ev.Deployed)
        await installation.broker.events.append("a", ev.TornDown())
        for owner in (store, stranger):
            owner.put(REF, "weights", b"x")
        before = await installation.remains()

        planned = await sweep(installation, dry_run=True)
        assert [(chore.kind, chore.target) for chore in planned.chores] == [("clean_up", "a")]
        assert await installation.remains() == before

        done = await sweep(installation)
        assert (done.chores, [chore.target for chore in done.unknown]) == (planned.chores, [str(REF)])
        assert await installation.remains() == [REF]

        await sweep(installation, remove_unknown=True)
    assert (await installation.remains(), list(stranger.sizes())) == ([], [REF])


async def lose_message(broker, stage):
    await topology.declare_consumer(
        broker.js, next(consumer for consumer in topology.CONSUMERS if consumer.durable == stage), 5
    )
    [message] = await (await broker.js.pull_subscribe_bind(durable=stage, stream=topology.EVENTS)).fetch()
    await message.ack_sync()


async def test_the_sweep_wakes_a_stage_whose_message_was_lost(installation):
    await installation.upload("a")
    await lose_message(installation.broker, "deploy")
    async with installation.services("deployer", "reaper"):
        await installation.event("a", ev.Deployed)


async def test_the_sweep_makes_up_for_a_lost_promotion_once(installation):
    broker = installation.broker

    async def is_promoted():
        return await Buckets(broker).aliases.targets() == {"prod": "a"} and not await Buckets(broker).claims.get(
            "promote", "a"
        )

    async with installation.services("deployer"):
        await installation.serve("a", asked={"alias": "prod"})
        await lose_message(broker, "promote")
        async with installation.services("reaper"):
            await eventually(is_promoted)
            await Buckets(broker).aliases.remove("prod")
            assert (await sweep(installation)).chores == []


async def test_the_sweep_drops_a_dead_workers_claim_once_its_stage_is_over(installation):
    claims = Buckets(installation.broker).claims
    await installation.upload("a")
    for stage in ("upload", "deploy"):
        await claims._bucket.put(f"{stage}/a", Claim(holder="dead", until=0, attempts=1))
    async with installation.services("reaper"):
        await sweep(installation)
    assert list(await claims.all()) == [("deploy", "a")]


async def test_the_sweep_wakes_an_open_evaluation_once_and_keeps_the_count_of_its_attempts(installation):
    evaluating, claims = Evaluating(installation.broker, installation.store), Buckets(installation.broker).claims
    dataset, rows = await evaluating.dataset(1), installation.broker.bucket(catalog.EVALUATIONS)
    for name, status in (("open", "running"), ("over", "cancelled")):
        await rows.put(name, evaluating.evaluation(name, dataset, ["a"], status=status))
        await claims._bucket.put(f"evaluate/{name}", Claim(holder="dead", until=0, attempts=1))
    async with installation.services("reaper"):
        await sweep(installation)
        assert (await sweep(installation)).chores == []
    assert await installation.broker.events.woken("evaluate") == {"open"}
    assert list(await claims.all()) == [("evaluate", "open")]


async def test_an_engine_is_stopped_while_the_store_is_down(installation):
    async with installation.services("deployer"):
        ref = await installation.upload("a")
        await installation.event("a", ev.Deployed)
    async with installation.services("reaper", s3_endpoint=f"http://127.0.0.1:{held_port()}"):
        await installation.tear_down("a")
        assert "Cannot reach" in (await sweep(installation)).problems[0]
    assert await installation.remains() == [ref]
    async with installation.services("reaper"):
        await installation.nothing_remains()
