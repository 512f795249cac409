"""Measurements of fidelity, with real services and scripted engines. The tests stand in for the uploader."""

import asyncio
import csv
import io
import math

import pytest

from modelyard import Client, ModelyardError
from modelyard.domain.submissions import events as ev
from modelyard.parsing.submissions import read_fields, validate
from modelyard_cli.output import show_record
from tests.gateway.conftest import api, gateway_settings, key_for  # noqa: F401
from tests.gateway.test_pages import signed_in
from tests.support import samples
from tests.support.evaluations import Evaluating
from tests.support.installation import KEY
from tests.support.judged import BASELINE, judged
from tests.support.scripted_engine import alternatives
from tests.support.waiting import eventually

SERVICES = ("deployer", "checker", "evaluator", "reaper")
CHATS = b'{"prompt": "A private question", "completion": "Hello there"}\n{"prompt": "And no reply to this one"}'


def kl_of(tilt):
    p, q = ([entry["logprob"] for entry in alternatives(20, one).values()] for one in (0, tilt))
    return pytest.approx(math.fsum(math.exp(one) * (one - other) for one, other in zip(p, q, strict=True)), rel=1e-3)


class Yard:
    def __init__(self, api, installation):  # noqa: F811
        self.api, self.installation = api, installation
        self.events, self.measurements = installation.broker.events, installation.buckets.measurements

    async def upload(self, name, tilt=0.5, source="files", **asked):
        """As a bare client of NATS would submit it."""
        self.installation.orders.give(name, "tilt", str(tilt))
        await self.installation.upload(name, asked=asked, source=source)

    async def start(self, name, dataset="chats", **options):
        return await self.api.ok("POST", f"/models/{name}/fidelity", {"dataset": dataset}, **options)

    async def twin_of(self, name):
        async def submitted():
            twin = (row := await self.measurements.get(name)) and row.is_open and row.twin
            return twin and (await self.events.state(twin)).live and twin

        return await eventually(submitted, what=f"the twin of {name}")

    async def serve_twin_of(self, name, **fields):
        await self.installation.upload(twin := await self.twin_of(name), quantization="none", **fields)
        return twin

    async def until(self, name, condition):
        async def reached():
            row = await self.measurements.get(name)
            return row and condition(row) and row

        return await eventually(reached, what=f"the measurement of {name}")

    async def ended(self, name, status="done"):
        row = await self.until(name, lambda row: not row.is_open)
        assert row.status == status, row
        return row

    async def record(self, name):
        return await self.api.ok("GET", f"/models/{name}")


@pytest.fixture
async def yard(api, installation):  # noqa: F811
    await api.ok("PUT", "/datasets/chats", data=CHATS)
    await api.ok("PUT", "/datasets/default", data=CHATS.replace(b"Hello", b"Hi"))
    return Yard(api, installation)


async def test_recipes_of_a_source_share_a_twin_which_is_torn_down_and_not_needed_again(yard, installation, capsys):
    async with installation.services(*SERVICES):
        await yard.upload("a", 0.5)
        await yard.upload(BASELINE, 1)
        await asyncio.gather(yard.start("a"), yard.start(BASELINE))
        assert await yard.api.refused("POST", "/models/a/fidelity") == (409, "fidelity_unfinished")
        assert await yard.twin_of("a") == await yard.twin_of(BASELINE)
        assert "It is being measured." in (await yard.record("a"))["fidelity_reason"]
        twin = await yard.twin_of("a")
        for path in ("pin", "resubmit", "fidelity"):
            assert await yard.api.refused("POST", f"/models/{twin}/{path}") == (409, "only_a_twin")
        await yard.serve_twin_of("a")
        first, second = await yard.ended("a"), await yard.ended(BASELINE)
        assert (first.fidelity.kl_mean, second.fidelity.kl_mean) == (kl_of(0.5), kl_of(1))
        assert (first.fidelity.same_top_token, second.fidelity.same_top_token) == (1, 0)
        assert first.fidelity.perplexity_ratio == pytest.approx(math.exp(0.5), abs=1e-3)
        await installation.event(twin, ev.TornDown)

        asked = (await yard.events.state(twin)).require(ev.Submitted)
        assert (asked.quantization_mode, asked.revision, asked.private, asked.dedicated) == (
            "none",
            "c" * 40,
            True,
            True,
        )
        assert twin not in await yard.api.ok("GET", "/leaderboard")
        # The engine is asked again, and the source is not.
        installation.orders.give("a", "tilt", "0.25")
        await yard.start("a")
        assert (await yard.ended("a")).fidelity.kl_mean == kl_of(0.25)
        assert [name for name in await yard.api.ok("GET", "/models/") if name.startswith("twin")] == [twin]

    record = await yard.record("a")
    show_record(record)
    assert validate(read_fields(capsys.readouterr().out.encode())).fidelity is True
    evaluating, kl_mean = Evaluating(installation.broker, installation.store), record["fidelity"]["kl_mean"]
    await judged(evaluating, await evaluating.dataset(1, name="other"), {"a": [0.25]})
    assert (await yard.api.ok("GET", "/evaluations/done"))["result"]["models"]["a"]["kl_mean"] == kl_mean
    async with signed_in(yard.api) as browser:
        for path in ("/ui/leaderboard", "/ui/evaluations/done"):
            assert (await browser.call("GET", path), f"{kl_mean:.4f}" in browser.text) == (200, True)
        await browser.call("GET", "/ui/leaderboard.csv")
        assert str(kl_mean) in [row["kl_mean"] for row in csv.DictReader(io.StringIO(browser.text))]
        await browser.call("GET", "/ui/models/a")
        assert (record["fidelity"]["summary"] in browser.text, twin in browser.text) == (True, False)
        assert await browser.post("/ui/models/a/fidelity", dataset="") == 303
        await browser.call("GET", "/ui/models/a")
        assert "No evaluator is running" in browser.text
        assert await browser.call("GET", "/ui/models/a/fidelity/cancel") == 200
        assert await browser.post("/ui/models/a/fidelity/cancel") == 303
    assert [(await yard.record("a"))[name] for name in ("fidelity", "fidelity_reason")] == [
        record["fidelity"],
        "The measurement was cancelled.",
    ]

    dataset = await evaluating.datasets.find("admin", "chats")
    assert [key.partition("/")[0] for key in evaluating.stored(dataset)] == ["examples", "logprobs"]
    await yard.api.ok("DELETE", "/datasets/chats")
    assert evaluating.stored(dataset) == []


async def test_only_an_owner_measures_and_the_twin_takes_a_place_of_the_quota(yard, key_for):  # noqa: F811
    owner, other, app = await key_for("dev", max_live=3), await key_for("other"), await key_for("site", "app")
    call, model = yard.api.refused, {"model_repo": "owner/model"}
    first = (await yard.api.ok("POST", "/models/submit", model, **owner))["submission_id"]
    for stranger in (other, app):
        for method, path in (("POST", "fidelity"), ("GET", "fidelity"), ("POST", "fidelity/cancel")):
            assert await call(method, f"/models/{first}/{path}", **stranger) == (403, "forbidden")
    assert await call("GET", f"/models/{first}/fidelity", **owner) == (404, "not_found")
    # The admin's dataset is not the developer's.
    assert await call("POST", f"/models/{first}/fidelity", {"dataset": "chats"}, **owner) == (404, "not_found")
    assert await yard.start(first, "default", **owner) == await yard.start(first, "default", **owner)
    assert await call("POST", "/models/submit", model | {"fidelity": True}, **owner) == (403, "quota_exceeded")
    await yard.api.ok("POST", f"/models/{first}/fidelity/cancel", **owner)
    await yard.api.ok("POST", "/models/submit", model | {"fidelity": True}, **owner)
    assert await call("POST", f"/models/{first}/fidelity", **owner) == (403, "quota_exceeded")

    await yard.events.append(first, samples.uploaded(kind="scorer"))
    assert await call("POST", f"/models/{first}/fidelity") == (409, "not_a_chat_model")
    await yard.api.ok("POST", f"/models/{first}/deactivate?force=true")
    assert await call("POST", f"/models/{first}/fidelity") == (409, "not_serving")


@pytest.mark.slow
async def test_an_engine_with_adapters_on_a_cpu_is_not_probed_while_it_makes_progress(installation, monkeypatch):
    monkeypatch.setattr("modelyard_deployer.replica_watch._ROUND", 0.2)
    orders = installation.orders
    async with installation.services("deployer"):
        await installation.serve("a", adapter=(8, "works"))
        await eventually(lambda: orders.probes("a") > 2)
        orders.give("a", "working")

        async def probes_after(rounds):
            scrapes = orders.scrapes("a")
            await eventually(lambda: orders.scrapes("a") >= scrapes + rounds)
            return orders.probes("a")

        count = await probes_after(3)
        assert await probes_after(3) == count
        orders.lift("a", "working")
        await eventually(lambda: orders.probes("a") > count)


async def held(yard, name):
    async def alert():
        return (await yard.record(name))["alert"]

    found = await eventually(alert, what=f"an alert of {name}")
    assert (found["code"], (await yard.record(name))["stage"]) == ("promotion_held", "serving")
    return found["message"]


@pytest.mark.slow
@pytest.mark.parametrize("strict", ["reaper", "checker"])
async def test_max_kl_holds_back_a_model_that_is_over_it_or_cannot_be_measured(yard, installation, strict):
    others = [name for name in SERVICES if name != strict]
    async with installation.services(*others), installation.services(strict, max_kl=0.05):
        await yard.upload("close", 0.5, alias="prod")
        await yard.twin_of("close")
        assert ((await yard.record("close"))["stage"], await installation.buckets.aliases.targets()) == (
            "comparing",
            {},
        )
        await yard.serve_twin_of("close")
        await installation.logged("close", "The alias prod now names it")

        await yard.upload("far", 1, alias="prod")
        await yard.upload("unknown", 0, source="other files", alias="prod")
        failed = ev.Failed(stage="upload", code="model_too_big", message="It needs 140 GiB.")
        await yard.events.append(twin := await yard.twin_of("unknown"), failed)
        assert "and MODELYARD_MAX_KL is 0.05" in await held(yard, "far")
        message = await held(yard, "unknown")
        assert all(words in message for words in ("MAX_KL could not be checked", "does not fit", "140 GiB"))
        await installation.event(twin, ev.TornDown)
        assert await installation.buckets.aliases.targets() == {"prod": "close"}


@pytest.mark.slow
async def test_with_room_for_one_engine_a_model_sleeps_for_its_twin_unless_it_is_in_production(yard, installation):
    limits = {"engine_memory": 4 * 2**30, "max_kl": 0.05}
    async with installation.services("deployer", "checker", "reaper", **limits):
        async with installation.services("evaluator"):
            await yard.upload("a", alias="prod")
            await yard.serve_twin_of("a")
            await installation.logged("a", "The engine goes to sleep, to make room")
            await installation.logged("a", "The alias prod now names it")
        async with installation.services("evaluator", start_timeout=0.5):
            await yard.start("prod")
            twin = await yard.serve_twin_of("a")
            failed = await yard.ended("a", "failed")
            assert (failed.error.code, failed.fidelity.kl_mean) == ("twin_does_not_fit", kl_of(0.5))
            assert "can become free beside a" in failed.error.message
            await installation.event(twin, ev.TornDown)


@pytest.mark.slow
async def test_a_bare_submission_asks_for_it_and_no_twin_outlasts_its_measurement(yard, installation):
    client = Client(f"http://127.0.0.1:{yard.api.settings.port}", KEY)
    async with installation.services("deployer", "checker", "reaper"):
        async with installation.services("evaluator"):
            # This developer has never used the bundled dataset.
            await yard.upload("a", fidelity=True, developer_uid="dev")
            await yard.serve_twin_of("a")
            assert (await yard.ended("a")).fidelity.tokens > 3000
            assert (await yard.record("a"))["stage"] == "serving"

            installation.orders.give("a", "deaf")
            await yard.start("a")
            await yard.serve_twin_of("a")
            assert (await yard.ended("a", "failed")).error.code == "option_refused"

            measuring = asyncio.create_task(asyncio.to_thread(client.fidelity, "a"))
            await yard.api.ok("POST", f"/models/{await yard.twin_of('a')}/teardown")
            with pytest.raises(ModelyardError, match="was ended before it had been read"):
                await measuring

            await yard.start("a", "default")
            twin = await yard.twin_of("a")
            await yard.api.ok("POST", "/models/a/fidelity/cancel")
            await installation.event(twin, ev.TornDown)

            await yard.start("a", "default")
            twin = await yard.twin_of("a")
        # A backup holds no queue.
        await installation.broker.js.purge_stream("MODELYARD_WORK", subject="modelyard_work.fidelity.a")
        chores = (await asyncio.to_thread(client.sweep))["chores"]
        assert [(one["kind"], one["target"]) for one in chores if "fidelity" in one["reason"]] == [("wake", "a")]
        assert (await yard.events.state(twin)).live
        await yard.api.ok("POST", "/models/a/fidelity/cancel")
        await asyncio.to_thread(client.sweep)
        await installation.event(twin, ev.TornDown)
