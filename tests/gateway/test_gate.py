"""Promotion by evaluation, with a real gateway and reaper. The tests stand in for the other services."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from modelyard import Client, ModelyardError
from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.evaluations import Evaluations
from modelyard.domain.evaluations.evaluation import JudgeRef, Requirement, Result
from modelyard.domain.problem import Problem
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams
from modelyard_cli.commands.datasets import with_stored_dataset
from modelyard_cli.commands.options import gate_of
from modelyard_cli.promotion import wait_for_alias
from modelyard_cli.sources import changes_from, submission_from
from modelyard_reaper.gate import objection
from tests.support import samples
from tests.support.evaluations import REFERENCE
from tests.support.installation import KEY
from tests.support.waiting import eventually

GATED = {"alias": "prod", "replace": True, "evaluate": {"dataset": "chats"}}
CHATS = b'{"prompt": "Hi", "completion": "Hello"}'


class Production:
    def __init__(self, api, installation):
        self.api, self.installation, self.events = api, installation, installation.broker.events
        self.evaluations = Evaluations(installation.broker.bucket(catalog.EVALUATIONS), self.events)
        self.client = Client(f"http://127.0.0.1:{api.settings.port}", KEY)

    async def serve(self, name=None, kind="chat", **fields):
        """With a name, as a bare client of NATS would submit it."""
        if name:
            await self.events.append(name, samples.submitted(**fields))
        name = name or await self.api.submit(**fields)
        for event in (samples.uploaded(kind=kind), samples.deployed()):
            await self.events.append(name, event)
        await self.installation.pass_checks(name)
        return name

    async def evaluation(self, name, baseline):
        async def found():
            evaluation_id = (await self.api.ok("GET", f"/models/{name}"))["evaluation_id"]
            evaluation = evaluation_id and await self.evaluations.get(evaluation_id)
            return evaluation and evaluation.baseline == baseline and evaluation

        return await eventually(found, what=f"an evaluation of {name} against {baseline}")

    async def conclude(self, evaluation, is_met):
        result = Result(winner=None, conclusion="So it was judged.", models={})
        await self.evaluations.end(evaluation.evaluation_id, "done", result=result, requirement_met=is_met)

    async def held(self, name):
        async def alert():
            return (await self.api.ok("GET", f"/models/{name}"))["alert"]

        found = await eventually(alert, what=f"an alert of {name}")
        assert found["code"] == "promotion_held"
        return found["message"]

    async def move(self, name):
        await self.api.ok("PUT", "/aliases/prod", {"submission_id": name})

    async def holder(self):
        return await self.installation.buckets.aliases.target("prod")


@pytest.fixture
async def production(api, installation):
    await api.ok("PUT", "/datasets/chats", data=CHATS)
    production = Production(api, installation)
    await production.serve("old")
    await production.move("old")
    return production


async def test_the_alias_moves_only_on_a_verdict_against_the_model_that_it_names(production, installation, capsys):
    await production.serve("other")
    await production.serve("judge", kind="scorer")
    gate = {"dataset": "chats", "require": "not-worse", "margin": 0.1, "judge": "judge"}
    async with installation.services("reaper"):
        name = await production.serve(**GATED | {"evaluate": gate})
        first = await production.evaluation(name, "old")
    assert (first.models, first.dataset.name) == (["old", name], "chats")
    assert first.requirement == Requirement(kind="not-worse", margin=0.1)
    assert first.judge == JudgeRef(kind="scorer", name="judge")
    assert json.loads((await production.events.state(name)).history[0].body)["schema_version"] == 2

    await production.conclude(first, is_met=True)
    await production.move("other")
    async with installation.services("reaper"):
        second = await production.evaluation(name, "other")
        assert await production.holder() == "other"
        await production.conclude(second, is_met=True)
        await installation.event("other", ev.TeardownRequested)
    assert (await production.holder(), len(await production.evaluations.all())) == (name, 2)
    await asyncio.to_thread(wait_for_alias, production.client, name, "prod")
    assert f"So it was judged.\nprod names {name}\n" in capsys.readouterr().err

    # An alias that has moved since the verdict stays, also at the very last step.
    aliases, later = installation.buckets.aliases, await production.events.state(await production.serve("later"))
    assert (await aliases.promote("prod", later, only_from="other")).submission_id == name
    again = (await production.api.ok("POST", f"/models/{name}/resubmit"))["submission_id"]
    assert (await production.events.state(again)).require(ev.Submitted).evaluate is None


async def test_everything_else_holds_the_promotion_and_says_why(production, installation):
    async with installation.services("reaper"):
        lost, failed, cancelled, abandoned = [await production.serve(**GATED) for _ in range(4)]
        await production.conclude(await production.evaluation(lost, "old"), is_met=False)
        cause = Problem(code="engine_failed", message="It crashed.", hint="")
        await production.evaluations.end((await production.evaluation(failed, "old")).evaluation_id, "failed", cause)
        await production.evaluations.cancel((await production.evaluation(cancelled, "old")).evaluation_id)
        unwanted = await production.evaluation(abandoned, "old")
        await installation.tear_down(abandoned)
        assert (await production.evaluations.get(unwanted.evaluation_id)).status == "cancelled"
        reasons = {
            lost: "did not show that it is better than old. So it was judged.",
            failed: "failed. It crashed.",
            cancelled: "was cancelled",
            await production.serve(**GATED | {"alias": "prdo"}): "It names no model",
            await production.serve(kind="scorer", **GATED): "is a scorer",
            await production.serve("a", **GATED | {"evaluate": {"dataset": "gone"}}): "no dataset 'gone'",
            await production.serve("b", **GATED | {"evaluate": {"dataset": "chats", "judge": "old"}}): "Only a gateway",
        }
        for name, reason in reasons.items():
            assert reason in await production.held(name)
        assert await production.api.ok("GET", "/aliases") == {"prod": "old"}
        with pytest.raises(ModelyardError, match="So it was judged"):
            await asyncio.to_thread(wait_for_alias, production.client, lost, "prod")

        overtaken = await production.serve(**GATED)
        unwanted = await production.evaluation(overtaken, "old")
        await production.serve("back", **GATED | {"replace": False, "rollback": True})
        await production.events.wake("promote", lost)
        assert "has since gone to back" in await production.held(overtaken)
        assert "So it was judged." in await production.held(lost)
    assert [one for one in await production.evaluations.all() if one.is_open] == []
    assert objection(unwanted.model_copy(update={"status": "failed", "requirement_met": True}))


async def test_the_gateway_checks_the_dataset_and_the_judge_at_once(production, api):
    await api.ok("PUT", "/datasets/prompts", data=b"Hi")
    for fields, refusal in (
        ({"alias": None, "replace": False}, (422, "invalid_submission")),
        ({"evaluate": {"require": "better"}}, (422, "invalid_submission")),
        ({"evaluate": {"dataset": "chats", "margin": 0.1}}, (422, "invalid_submission")),
        ({"resolved_judge": {"kind": "likelihood"}}, (422, "invalid_submission")),
        ({"evaluate": {"dataset": "chats", "criteria": "Brevity"}}, (422, "invalid_request")),
        ({"evaluate": {"dataset": "prompts"}}, (422, "no_references")),
        ({"evaluate": {"dataset": "nothing"}}, (404, "not_found")),
        ({"evaluate": {"dataset": "chats", "judge": "nobody"}}, (404, "not_found")),
    ):
        assert await api.refused("POST", "/models/submit", {"model_repo": "a/b"} | GATED | fields) == refusal
    assert list(await api.ok("GET", "/models/")) == ["old"]


async def test_a_file_names_its_dataset_from_its_own_folder_and_flags_go_on_top(production, tmp_path):
    (tmp_path / "my chats.jsonl").write_bytes(CHATS)
    (tmp_path / "model.yaml").write_text("model_repo: a/b\nalias: prod\nevaluate:\n  dataset: my chats.jsonl\n")
    changes = changes_from([], evaluate=gate_of(None, "not-worse", 0, None, None))
    fields = submission_from(str(tmp_path / "model.yaml"), changes)
    name = await production.api.submit(**await asyncio.to_thread(with_stored_dataset, production.client, fields))
    gate = (await production.events.state(name)).require(ev.Submitted).evaluate
    assert gate.requirement == Requirement(kind="not-worse", margin=0)
    assert (await production.api.ok("GET", f"/datasets/{gate.dataset}"))["sample"][0]["reference"] == "Hello"


@pytest.mark.slow
async def test_the_exit_status_says_whether_a_real_evaluation_moved_the_alias(api, installation, tmp_path):
    rows = [{"prompt": f"Question {number}", "completion": REFERENCE} for number in (*range(40), 0)]
    (file := tmp_path / "chats.json").write_text(json.dumps(rows))
    settings = {"MODELYARD_URL": f"http://127.0.0.1:{api.settings.port}", "MODELYARD_API_KEY": KEY}

    async def command(*arguments):
        words = [sys.executable, "-m", "modelyard_cli", *map(str, arguments)]
        return await asyncio.to_thread(subprocess.run, words, env=os.environ | settings, capture_output=True, text=True)

    async def submitted(repo, adapter, dataset):
        running = asyncio.create_task(command("submit", repo, "--alias", "prod", "--replace", "--evaluate", dataset))
        await installation.event(f"{repo}_v1", ev.Submitted)
        await installation.serve(f"{repo}_v1", artifact="base", adapter=(8, adapter), **recipe)
        return await running

    recipe = {"generation_params": GenerationParams(best_of=1)}
    added = await command("datasets", "add", "chats", file)
    assert ("has 40 conversations" in added.stdout, "Left out 1 row" in added.stderr) == (True, True), added
    async with installation.services("deployer", "reaper", "evaluator"):
        await installation.serve("old", artifact="base", adapter=(8, "ignored"), **recipe)
        await api.ok("PUT", "/aliases/prod", {"submission_id": "old"})
        # The scripted engine finds any text more likely with an adapter that works.
        better = await submitted("good", "works", file)
        assert (better.returncode, better.stdout) == (0, "good_v1\n"), better.stderr
        assert "was shown to be better than the baseline" in better.stderr
        worse = await submitted("poor", "ignored", "chats")
        assert (worse.returncode, "did not show that it is better than good_v1" in worse.stderr) == (1, True), worse
        await installation.event("old", ev.TornDown)
    assert await api.ok("GET", "/aliases") == {"prod": "good_v1"}
    shown, listed = await asyncio.gather(command("datasets", "show", "chats"), command("datasets", "list"))
    assert (shown.stdout.count(f"  reference: {REFERENCE}"), len(listed.stdout.splitlines())) == (3, 3)
    assert (await command("datasets", "remove", "chats")).stdout == "The dataset chats is removed\n"
