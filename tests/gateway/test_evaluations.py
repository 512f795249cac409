"""The routes of evaluations. No evaluator runs: a test gives an evaluation its result itself."""

import asyncio

import pytest

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.evaluations import Evaluations
from modelyard.domain.evaluations.evaluation import ModelResult, Result
from modelyard.domain.submissions import events as ev
from tests.support import samples


@pytest.fixture
def add(installation):
    async def add(name, owner="admin", kind="chat", **asked):
        await installation.broker.events.append(name, samples.submitted(developer_uid=owner, **asked))
        await installation.broker.events.append(name, samples.uploaded(kind=kind))

    return add


@pytest.fixture
def finish(installation):
    async def finish(evaluation, ranking):
        """Each model is clearly behind all that come before it."""
        unknown = dict.fromkeys(("win_rate", "win_rate_interval", "length_controlled_win_rate", "bits_per_byte"))
        models = {
            name: ModelResult(rank=place + 1, examples=16, behind=ranking[:place], **unknown)
            for place, name in enumerate(ranking)
        }
        evaluations = Evaluations(installation.broker.bucket(catalog.EVALUATIONS), installation.broker.events)
        result = Result(winner=ranking[0], conclusion="", models=models)
        await evaluations.end(evaluation["evaluation_id"], "done", result=result)

    return finish


async def test_a_request_that_cannot_work_is_refused_with_its_cause(api, installation, add):
    for name in ("a", "b", "broken"):
        await add(name)
    await add("scorer", kind="scorer")
    await installation.broker.events.append("broken", ev.Failed(code="no_weights", message="It has no weights."))
    await installation.buckets.aliases.move("prod", await installation.broker.events.state("a"))
    await api.ok("PUT", "/datasets/prompts?filename=prompts.txt", data="Hello\nGoodbye\n")
    for body, code, cause in (
        ({"models": []}, "invalid_request", "models"),
        ({"models": ["a", "typo"]}, "not_found", "'typo'"),
        ({"models": ["a", "b", "prod"]}, "invalid_request", "a is given twice, as a and as prod"),
        ({"models": ["a", "broken"]}, "not_serving", "broken is failed (no_weights): It has no weights."),
        ({"models": ["a"], "baseline": "scorer"}, "not_a_chat_model", "scorer is a scorer"),
        ({"models": ["a"], "criteria": "Brief"}, "invalid_request", "there is no judge"),
        ({"models": ["a"], "criteria": "Brief", "judge": "scorer"}, "invalid_request", "scorer is a scorer"),
        ({"models": ["a"], "dataset": "prompts"}, "no_references", "prompts has none"),
        ({"models": ["a"], "dataset": "typo"}, "not_found", "no dataset 'typo'"),
    ):
        error = (await api.call("POST", "/evaluations", body))[1]["error"]
        assert (error["code"], cause in error["message"]) == (code, True), error
    assert await api.ok("GET", "/evaluations") == []

    made = await api.ok("POST", "/evaluations", {"models": ["b"], "baseline": "prod", "judge": "scorer"})
    assert (made["models"], made["baseline"], made["judge"]["kind"]) == (["a", "b"], "a", "scorer")
    assert (made["status"], made["dataset"]["name"]) == ("pending", "default")
    assert made["progress"]["detail"].startswith("No evaluator is running.")


async def test_an_evaluation_is_its_owners_and_counts_against_the_quota_until_it_ends(api, add, key_for):
    owner, stranger = await key_for("owner", max_evaluations=1), await key_for("stranger")
    await add("secret", "owner", private=True)
    asked = {"models": ["secret"]}
    assert await api.refused("POST", "/evaluations", asked, **stranger) == (404, "not_found")
    answers = await asyncio.gather(*(api.call("POST", "/evaluations", asked, **owner) for _ in range(3)))
    assert sorted(status for status, _ in answers) == [200, 403, 403]
    [made] = await api.ok("GET", "/evaluations", **owner)
    path = f"/evaluations/{made['evaluation_id']}"

    assert (await api.ok("GET", "/evaluations", **stranger), await api.ok("GET", "/evaluations")) == ([], [made])
    for method, end in (("GET", ""), ("DELETE", ""), ("POST", "/cancel"), ("POST", "/keep")):
        assert await api.refused(method, path + end, {"top": 1}, **stranger) == (404, "not_found")
    assert await api.refused("DELETE", path, **owner) == (409, "evaluation_unfinished")
    assert (await api.ok("POST", f"{path}/cancel", **owner))["status"] == "cancelled"
    assert await api.refused("POST", f"{path}/keep", {"top": 1}, **owner) == (409, "no_verdict")
    second = await api.ok("POST", "/evaluations", asked, **owner)
    assert await api.ok("GET", "/evaluations?status=pending") == await api.ok("GET", "/evaluations?limit=1") == [second]
    await api.ok("DELETE", path, **owner)
    assert await api.ok("GET", "/evaluations") == [second]


async def test_keep_deactivates_only_own_unprotected_candidates_behind_enough_live_models(
    api, installation, add, finish
):
    ranking = ["gone", "first", "second", "loser", "pinned", "named", "theirs", "promised", "busy", "base"]
    for name in ranking:
        await add(name, "other" if name == "theirs" else "admin", **({"alias": "next"} if name == "promised" else {}))
    made = await api.ok("POST", "/evaluations", {"models": ranking[:-1], "baseline": "base"})
    await finish(made, ranking)
    await api.ok("POST", "/evaluations", {"models": ["busy"]})
    await api.ok("POST", "/models/gone/deactivate")
    await api.ok("POST", "/models/pinned/pin")
    await installation.buckets.aliases.move("prod", await installation.broker.events.state("named"))

    for is_dry, inactive in ((True, {"gone"}), (False, {"gone", "loser"})):
        plan = await api.ok("POST", f"/evaluations/{made['evaluation_id']}/keep", {"top": 2, "dry_run": is_dry})
        assert [(one["submission_id"], one["spared_as"]) for one in plan] == [
            ("base", "the baseline"),
            ("busy", "in an unfinished evaluation"),
            ("promised", "waiting for the alias next"),
            ("theirs", "another developer's"),
            ("named", "named by the alias prod"),
            ("pinned", "pinned"),
            ("loser", None),
        ]
        assert set(await api.ok("GET", "/models/?status=inactive")) == inactive
