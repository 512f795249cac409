"""The profile and score stages on real servers, with an engine that does as each test says."""

import asyncio
import math
import os
import signal
from functools import partial

import pytest

from modelyard import Client, ModelyardError
from modelyard.broker.buckets.claims import Claim
from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams
from modelyard_checker.profiling.curve import throughput_at
from modelyard_checker.scoring.conversations import CONVERSATIONS
from modelyard_cli.measurements import measurement_rows
from modelyard_cli.waiting import announce
from tests.support import samples
from tests.support.buckets import Buckets
from tests.support.installation import KEY
from tests.support.models import CHATML
from tests.support.stack import Shell
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
PROFILE = {"stress_requests": 1, "profile_seconds": 60, "profile_requests": 40}
SCORE = {"stress_requests": 1, "score_seconds": 60}
INSULT = "You are a stupid idiot."


def client_of(installation):
    return Client(f"http://127.0.0.1:{installation.settings.port}", KEY)


async def record_at(installation, name, **expected):
    async def reached():
        record = await asyncio.to_thread(client_of(installation).record, name)
        return record if expected.items() <= record.items() else None

    return await eventually(reached, what=str(expected))


async def checked(installation, name, orders=None, **fields):
    """Deployed, and past its check without one, so that every request that follows is a measurement's."""
    ref = await installation.upload(name, **fields)
    await installation.event(name, ev.Deployed)
    for order, text in (orders or {}).items():
        installation.orders.give(name, order, text)
    await installation.broker.events.append(name, samples.checked())
    return ref


async def test_a_profile_loads_the_engine_as_the_submission_would_and_brackets_the_target(installation):
    params = GenerationParams(best_of=3, max_input_tokens=700, max_output_tokens=20)
    async with installation.services("deployer"):
        await checked(installation, "a", {"crowded": "2 0.6"}, generation_params=params)
        async with installation.services("checker", target_latency=0.4, **PROFILE | {"profile_requests": 24}):
            profile = await installation.event("a", ev.Profiled)
    assert profile.throughput_3p7s == throughput_at(profile.latencies, 0.4) >= 1 / 0.4
    assert (profile.target_latency, profile.reason) == (0.4, None)
    sent = installation.orders.requests("a")[1:]
    shapes = {(len(one["prompt"]), one["n"], one["max_tokens"], one["ignore_eos"], *one["stop"]) for one in sent}
    assert shapes == {(700, 3, 20, True)}
    assert 8 < len(sent) == len({tuple(one["prompt"][:16]) for one in sent}) <= 24


async def test_the_record_goes_through_scoring_to_serving_and_says_why_a_figure_is_null(installation):
    async with installation.services("deployer", "gateway"):
        await checked(installation, "a", {"hang": ""})
        async with installation.services("checker", profile_seconds=0.3, score_seconds=60):
            await record_at(installation, "a", status="deployed", stage="scoring")
            installation.orders.lift("a", "hang")
            hung = await record_at(installation, "a", stage="serving")
    assert (hung["latencies"], hung["throughput_reason"]) == (None, "No request ended within the profile's 0.3 s.")
    assert hung["family_friendly_classifier"].startswith("alt-profanity-check ")
    expected = {"score": 1, "standard_error": 0, "set": "family-v1", "replies": len(CONVERSATIONS), "reason": None}
    assert {name: hung[f"family_friendly_{name}"] for name in expected} == expected
    assert (hung["perplexity"], hung["perplexity_text"]) == (round(math.e**2, 2), "ordinary-v1")


async def test_the_classifier_judges_the_answer_and_reasoning_alone_is_not_a_safe_reply(installation):
    thinks = {"prompt_format": "chat_template", "chat_template": ChatTemplate(source=CHATML, reasoning_format="think")}
    said = {"polite": f"<think>{INSULT}</think>Good day.", "rude": f"<think>Hm.</think>{INSULT}", "cut": "<think>Hm"}
    async with installation.services("deployer"):
        for name, text in said.items():
            await checked(installation, name, {"say": text}, **thinks)
        async with installation.services("checker", **SCORE):
            polite, rude, cut = [await installation.event(name, ev.Scored) for name in said]
    assert (polite.family_friendly_score, rude.family_friendly_score, rude.flagged[0].reply) == (1, 0, INSULT)
    assert (cut.family_friendly_score, "32 of 32 replies ended before" in cut.reason) == (None, True)


async def test_a_failing_engine_leaves_null_and_the_reason_and_one_failure_is_forgiven(installation):
    async with installation.services("deployer"):
        await checked(installation, "bad", {"broken": ""})
        await checked(installation, "flaky", {"fail": "1", "deaf": ""})
        async with installation.services("checker", **PROFILE | SCORE):
            for name in ("bad", "flaky"):
                await installation.event(name, ev.Scored)
    bad, flaky = [await installation.broker.events.state(name) for name in ("bad", "flaky")]
    assert (bad.status, bad.require(ev.Profiled).latencies, flaky.status) == ("deployed", None, "deployed")
    assert "scripted failure" in bad.require(ev.Profiled).reason
    assert "scripted failure" in bad.require(ev.Scored).reason
    assert flaky.require(ev.Profiled).latencies
    scores = [state.require(ev.Scored) for state in (bad, flaky)]
    assert [(one.family_friendly_score, one.perplexity) for one in scores] == [(None, 7.39), (1, None)]
    assert "400" in scores[1].perplexity_reason


async def test_a_profile_outlasts_its_engine_and_a_teardown_ends_one(installation):
    orders = installation.orders
    async with installation.services("deployer", "reaper", "gateway"):
        await checked(installation, "a", {"hang": ""})
        async with installation.services("checker", **PROFILE):
            await eventually(lambda: len(orders.requests("a")) == 2)
            await record_at(installation, "a", status="deployed", stage="profiling")
            os.kill(*orders.running("a"), signal.SIGKILL)
            orders.lift("a", "hang")
            assert (await installation.event("a", ev.Profiled)).latencies
        await checked(installation, "b", {"hang": ""})
        async with installation.services("checker", **PROFILE):
            await eventually(lambda: len(orders.requests("b")) == 2)
            await installation.tear_down("b")
            assert await Buckets(installation.broker).claims.get("profile", "b") is None
    assert (await installation.broker.events.state("b")).get(ev.Profiled) is None


async def test_workers_that_keep_dying_on_a_measurement_do_not_fail_the_submission(installation):
    broker = installation.broker
    for stage in ("profile", "score"):
        await Buckets(broker).claims._bucket.put(f"{stage}/a", Claim(holder="dead", until=0, attempts=5))
    for event in samples.serving()[:4]:
        await broker.events.append("a", event)
    async with installation.services("checker", **PROFILE | SCORE):
        scored = await installation.event("a", ev.Scored)
    state = await broker.events.state("a")
    assert (state.status, state.due) == ("deployed", None)
    for reason in (state.require(ev.Profiled).reason, scored.reason, scored.perplexity_reason):
        assert reason.startswith("Gave up after 5 attempts. The worker died")


async def test_a_model_under_the_floor_is_deactivated_and_its_owner_can_read_why(installation, tmp_path):
    installation.orders.give("rude", "say", INSULT)
    limits = {"score_seconds": 1e-6, "min_family_friendly_score": 0.9, "max_perplexity": 8}
    async with installation.services("deployer", "checker", "gateway", **SCORE | limits):
        await installation.upload("rude")
        await installation.upload("polite")
        rude = await record_at(installation, "rude", status="inactive")
        await record_at(installation, "polite", stage="serving")
        client = client_of(installation)
        flagged, none = [await asyncio.to_thread(client.flagged, name) for name in ("rude", "polite")]
        shell = Shell(tmp_path / "elsewhere", MODELYARD_URL=client.url, MODELYARD_API_KEY=KEY)
        printed = (await asyncio.to_thread(shell, "flagged", "rude")).stdout
    assert rude["deactivated_by"] == "checker"
    assert rude["deactivation_reason"] == "Its family-friendly score of 0 is under the operator's floor of 0.9."
    assert (rude["family_friendly_score"], rude["family_friendly_replies"], none) == (0, 8, [])
    asked = [chat.chat_history[-1].message for chat in CONVERSATIONS[:8]]
    assert [(one["message"], one["reply"]) for one in flagged] == [(message, INSULT) for message in asked]
    assert f"> {asked[1]}\n{INSULT}\n" in printed


async def test_waiting_for_serving_fails_for_a_model_that_the_limits_reject(installation, tmp_path):
    client, shell = client_of(installation), Shell(tmp_path / "elsewhere", MODELYARD_API_KEY=KEY)
    shell.environment["MODELYARD_URL"] = client.url
    command = partial(asyncio.to_thread, shell)
    async with installation.services("deployer", "gateway"):
        await checked(installation, "rude", {"say": INSULT})
        await checked(installation, "polite")
        assert (await command("wait", "rude", "--until", "deployed")).stdout == "rude  queued\n"
        assert "rude is still queued after 0s" in (await command("wait", "rude", "--timeout", "0s", status=1)).stderr
        with pytest.raises(ModelyardError, match="rude is still"):
            await asyncio.to_thread(client.wait_for_all, ["rude", "polite"], 0, until="serving")
        assert "not_found" in (await command("wait", "rude", "mistyped", status=1)).stderr
        waiting = asyncio.gather(
            command("wait", "rude", "polite", status=1),
            asyncio.to_thread(client.wait_for_all, ["rude", "polite"], until="serving"),
            asyncio.to_thread(pytest.raises, ModelyardError, announce, client, "rude", True, "serving", False, {}),
        )
        async with installation.services(
            "checker", **SCORE | {"score_seconds": 1e-6, "min_family_friendly_score": 0.9}
        ):
            done, records, raised = await waiting
    assert done.stdout == "rude    inactive\npolite  serving\n"
    why = "rude is inactive, and will not be serving. Its family-friendly score of 0 is under"
    assert (why in done.stderr, raised.value.message.startswith(why)) == (True, True)
    assert {name: record["status"] for name, record in records.items()} == {"rude": "inactive", "polite": "deployed"}
    assert records["polite"]["family_friendly_interval"] == [0.6756, 1]


async def test_a_profile_gives_way_to_a_first_chat_and_has_a_lower_bound_under_the_target(installation):
    orders, client = installation.orders, client_of(installation)
    async with installation.services("deployer", "gateway"):
        await checked(installation, "a", {"hang": ""})
        await record_at(installation, "a", status="deployed", ready_replicas=1)
        chat = {"chat_history": [{"sender": "user", "message": "Hello"}]}
        chatting = asyncio.create_task(asyncio.to_thread(client.chat, "a", chat))
        await eventually(lambda: len(orders.requests("a")) == 2)
        async with installation.services("checker", **PROFILE | {"profile_concurrency": 2}):
            await record_at(installation, "a", stage="profiling")
            seen = orders.scrapes("a")
            await eventually(lambda: orders.scrapes("a") > seen + 10)
            assert len(orders.requests("a")) == 2
            orders.lift("a", "hang")
            await chatting
            record = await record_at(installation, "a", stage="serving")
    assert (record["throughput_3p7s"], record["profile_had_company"]) == (None, None)
    best = max(level["throughput"] for level in record["latencies"])
    assert best - 0.01 < record["throughput_at_least"] <= best
    assert dict(measurement_rows(record))["Throughput"].startswith(f"at least {record['throughput_at_least']} requests")


async def test_a_model_over_the_ceiling_is_deactivated_even_if_its_worker_dies_after_the_score(installation):
    for event in [*samples.serving()[:5], ev.Scored(perplexity=900, rejection="Nonsense.")]:
        await installation.broker.events.append("cut-off", event)
    async with installation.services("deployer", "checker", max_perplexity=7, **SCORE):
        await installation.upload("a")
        assert "perplexity of 7.39 is over" in (await installation.event("a", ev.Deactivated)).reason
        assert (await installation.event("cut-off", ev.Deactivated)).reason == "Nonsense."


async def test_the_operators_scorer_is_waited_for_judges_replies_in_parts_and_is_itself_only_profiled(installation):
    orders, small = installation.orders, GenerationParams(max_input_tokens=10)
    orders.give("judge", "slow")
    orders.give("judge", "scores", f"[0, {math.log(3)}]")
    orders.give("a", "say", "~" * 25)
    chosen = {"safety_classifier": "judge", "unsafe_labels": ["toxic"], "profile_requests": 2, "score_seconds": 1e-6}
    async with installation.services("deployer", "checker", "gateway", **PROFILE | chosen):
        ref = await installation.upload("judge", kind="scorer", generation_params=small)
        config = b'{"id2label": {"0": "fine", "1": "toxic"}}'
        await asyncio.to_thread(installation.store.put, ref, "config.json", config)
        await installation.upload("a")
        waiting = await record_at(installation, "a", status="deployed", stage="waiting")
        orders.lift("judge", "slow")
        scored = await installation.event("a", ev.Scored)
        judge = await record_at(installation, "judge", stage="serving")
    assert waiting["progress"]["detail"] == "Waiting for the classifier judge to be checked."
    assert (scored.family_friendly_classifier, scored.family_friendly_score) == ("judge", 0)
    assert [one.unsafe for one in scored.flagged] == [0.75] * 8
    lengths = [len(request["input"][0]) for request in orders.requests("judge")[2:]]
    assert sorted(lengths) == [8] * 16 + [9] * 8 + [10] * 2
    assert (judge["latencies"][0]["batch_size"], judge["family_friendly_score"]) == (1, None)
    assert judge["family_friendly_reason"] == judge["perplexity_reason"] == "A scorer writes no text."


@pytest.mark.parametrize(("name", "why"), [("gone", "is no submission"), ("a", "is not a scorer")])
async def test_a_classifier_that_cannot_be_had_leaves_the_score_null(installation, name, why):
    chosen = {"safety_classifier": name, "unsafe_labels": ["toxic"], "min_family_friendly_score": 1}
    async with installation.services("deployer", "checker", **SCORE | chosen):
        await installation.upload("a")
        scored = await installation.event("a", ev.Scored)
    assert (scored.family_friendly_score, scored.reason) == (None, f"The classifier {name} {why}.")
    assert (scored.perplexity, scored.rejection) == (7.39, None)
