"""Promotions that are held back, models that are kept for a rollback, and plans that have gone out of date."""

import asyncio
import time

import pytest

from modelyard import Client, ModelyardError
from modelyard.broker.buckets.rows import Presence
from modelyard.broker.rpc.sweep import SWEEP_SUBJECT, SweepRequest
from modelyard.domain.submissions import events as ev
from modelyard_arena import service as arena_service
from modelyard_cli.waiting import wait_until_promoted
from modelyard_reaper import sweep as sweep_module
from tests.support.installation import KEY
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
REPLACING = {"alias": "prod", "replace": True}


async def sweep(installation):
    await installation.broker.client.request(SWEEP_SUBJECT, SweepRequest().model_dump_json().encode(), 60)


@pytest.mark.parametrize("who_has_the_limit", ["checker", "reaper"])
async def test_a_limit_that_could_not_be_checked_holds_the_promotion_back(api, installation, who_has_the_limit):
    limit = {"min_family_friendly_score": 0.9}
    mistyped = {"safety_classifier": "gaurd", "unsafe_labels": ["unsafe"], "score_seconds": 1}
    async with installation.services("deployer", "reaper", **limit if who_has_the_limit == "reaper" else {}):
        await installation.serve("old")
        await api.ok("PUT", "/aliases/prod", {"submission_id": "old"})
        async with installation.services("checker", **mistyped, **limit if who_has_the_limit == "checker" else {}):
            await installation.upload("new", asked=REPLACING)
            await installation.logged("new", "The alias prod was not moved")

        async def alert():
            return (await api.ok("GET", "/models/new"))["alert"]

        held = await eventually(alert)
        assert (held["code"], "gaurd" in held["message"]) == ("promotion_held", True)
        # What makes `submit --wait` exit with status 1.
        with pytest.raises(ModelyardError, match="could not be checked"):
            await asyncio.to_thread(
                wait_until_promoted, Client(f"http://127.0.0.1:{api.settings.port}", KEY), "new", "prod"
            )
        assert (await api.ok("GET", "/models/prod"))["submission_id"] == "old"
        assert (await installation.broker.events.state("old")).status == "deployed"
        await api.ok("PUT", "/aliases/prod", {"submission_id": "new"})
        assert await alert() is None


async def test_a_kept_model_is_rolled_back_to_at_once_or_else_torn_down_in_time(api, installation, key_for):
    keeping, overrides = REPLACING | {"keep_previous": "1h"}, installation.buckets.overrides
    async with installation.services("deployer", "reaper"):
        await installation.serve("a", asked=REPLACING)
        await installation.logged("a", "prod now names it")
        assert await api.refused("POST", "/aliases/prod/rollback") == (409, "no_previous_holder")
        await installation.serve("b", asked=keeping | {"private": True})
        await installation.logged("b", "keeps running for 3,600 s")
        await sweep(installation)
        rolled = await api.ok("POST", "/aliases/prod/rollback")
        assert rolled == {"name": "prod", "previous": "a", "submission_id": "a", "serving": True}
        assert (await overrides.get("a")).kept_until is None

        history = await api.ok("GET", "/aliases/prod/history")
        assert [(move["submission_id"], move["by"]) for move in history] == [
            ("a", "rollback"),
            ("b", "promotion"),
            ("a", "promotion"),
        ]
        developer = await key_for("team")
        assert len(await api.ok("GET", "/aliases/prod/history", **developer)) == 2
        assert await api.refused("POST", "/aliases/prod/rollback", **developer) == (403, "forbidden")
        assert await api.refused("POST", "/aliases/absent/rollback") == (404, "not_found")

        await installation.serve("c", asked=keeping)
        await installation.logged("c", "keeps running")
        await overrides.change("a", lambda row: row.model_copy(update={"kept_until": time.time()}))
        await sweep(installation)
        await installation.event("a", ev.TornDown)
        assert (await installation.broker.events.state("a")).require(ev.TeardownRequested).reason == "c replaces it"

        # The retention is zero, so only being the previous holder keeps its artifact.
        artifact = (await installation.broker.events.state("a")).require(ev.Uploaded).artifact
        await sweep(installation)
        assert installation.store.manifest(artifact)
        first, again = [await api.ok("POST", "/aliases/prod/rollback?wait=0") for _ in range(2)]
        assert (first == again, first["previous"], first["serving"]) == (True, "a", False)
        await api.ok("DELETE", "/aliases/prod")
        await sweep(installation)
        assert installation.store.manifest(artifact) is None


async def test_ending_an_aliased_model_works_with_a_warning(api, installation):
    async with installation.services("deployer"):
        await asyncio.gather(installation.serve("a"), installation.serve("b"))
    await api.ok("PUT", "/aliases/prod", {"submission_id": "a"})
    assert (await api.ok("POST", "/models/b/teardown"))["warning"] is None
    ended = await api.ok("POST", "/models/prod/teardown")
    assert (ended["status"], "Chats with prod now fail" in ended["warning"]) == ("inactive", True)


async def test_a_new_field_waits_until_no_older_worker_runs(api, installation):
    asked = {"model_repo": "owner/model", **REPLACING, "keep_previous": 60}
    await installation.buckets.workers.put("old", Presence(service="checker", host="old", pid=1))
    assert await api.refused("POST", "/models/submit", asked) == (503, "upgrade_unfinished")
    plain = await api.submit()
    await installation.buckets.workers.delete("old")
    versions = [
        (await installation.broker.events.state(name)).require(ev.Submitted).schema_version
        for name in (plain, await api.submit(**asked))
    ]
    assert versions == [1, 2]


def after_planning(monkeypatch, module, name, interfere):
    """The planner's caller then acts on a plan from before the interference."""
    planner = getattr(module, name)

    async def planned(*arguments):
        plan = await planner(*arguments)
        await interfere()
        return plan

    monkeypatch.setattr(module, name, planned)


@pytest.mark.parametrize("protection", ["pin", "alias", "user", None])
async def test_the_reaper_spares_a_scorer_that_is_protected_after_it_has_planned(
    api, installation, monkeypatch, protection
):
    async def protect():
        if protection == "pin":
            await api.ok("POST", "/models/judge/pin")
        elif protection == "alias":
            await api.ok("PUT", "/aliases/best", {"submission_id": "judge"})
        elif protection == "user":
            await api.submit(reward_model="judge")

    async with installation.services("deployer"):
        await installation.serve("judge", kind="scorer", asked={"on_demand": True})
    after_planning(monkeypatch, sweep_module, "take_inventory", protect)
    async with installation.services("reaper", deactivation_grace=0):
        await sweep(installation)
    assert (await installation.broker.events.state("judge")).live == bool(protection)


async def test_the_arena_spares_a_model_that_is_pinned_after_it_has_planned(api, installation, monkeypatch):
    async with installation.services("deployer"):
        for name in "abcd":
            await installation.serve(name)
    plans = []

    async def pin_after_the_last_plan():
        plans.append(None)
        if len(plans) == 2:
            await api.ok("POST", "/models/a/pin")

    after_planning(monkeypatch, arena_service, "retirement_candidates", pin_after_the_last_plan)
    async with installation.services("arena", max_lifetime=0.001, retirement="off"):
        retired = await api.ok("POST", "/arena/retire")
    assert [(one["submission_id"], one["spared_as"]) for one in retired[:2]] == [("a", "pinned"), ("b", None)]
    assert [(await installation.broker.events.state(name)).status for name in "ab"] == ["deployed", "inactive"]
