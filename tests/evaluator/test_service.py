"""The evaluator against real NATS and S3, with scripted engines."""

import asyncio
import math
import os
import signal
import time
from collections import Counter

import pytest
from tokenizers import Tokenizer

from modelyard.artifacts import evaluation_store as series
from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.claims import Claims
from modelyard.broker.buckets.rows import LastUse
from modelyard.domain.engines.sizing import GIB
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference import draining
from modelyard_deployer.sleeping import plan
from modelyard_evaluator import engines, pacing, progress
from modelyard_gateway.evaluations.pairs import StoredPairs, blocks_for
from tests.support.evaluations import REFERENCE, Evaluating
from tests.support.waiting import eventually

ONE = {"generation_params": GenerationParams(best_of=1)}
GOOD, PLAIN = (
    {"artifact": "base", "adapter": (8, "works"), **ONE},
    {"artifact": "base", "adapter": (8, "ignored"), **ONE},
)


@pytest.fixture
def evaluating(broker, store, monkeypatch):
    monkeypatch.setattr(progress, "_INTERVAL", 0.05)
    monkeypatch.setattr(engines, "_POLL", 0.05)
    monkeypatch.setattr(pacing, "_LOOK_INTERVAL", 0.05)
    monkeypatch.setattr("modelyard.workers.attempt._PAUSE_DELAY", 0.1)
    return Evaluating(broker, store)


def replies_asked(installation, engine):
    return [request for request in installation.orders.requests(engine) if request.get("seed")]


async def summary_of(evaluating, name, model):
    """The stored leads, which have to be those that the gateway finds in the pairs."""
    row = await evaluating.evaluations.get(name)
    pairs = StoredPairs(evaluating.store, row)
    leads = series.leads(row.judge_address, row.addresses[row.baseline], row.addresses[model])
    summary = await evaluating.store.read(row.dataset, leads, pairs.counts[model])
    assert summary == [one.lead for n in blocks_for(pairs.counts[model]) for one in await pairs.judgments(model, n)]
    return summary


async def test_a_verdict_comes_early_and_nothing_is_done_twice(installation, evaluating, nats):
    dataset, orders = await evaluating.dataset(128), installation.orders
    async with installation.services("deployer", "evaluator"):
        await installation.serve("plain", **PLAIN)
        await installation.upload("good", **GOOD)
        await evaluating.start("first", dataset, ["plain", "good"])
        assert (await evaluating.saying("first", "Waiting for good to be deployed and checked")).status == "pending"
        await installation.event("good", ev.Deployed)
        await installation.pass_checks("good")
        first = await evaluating.ended("first")

        # The scripted engine gives each token -1.5 with an adapter that works, and otherwise -2.
        tokens = sum(
            end > 1 for _, end in Tokenizer.from_buffer(installation.tokenizer).encode(f" {REFERENCE}").offsets
        )
        bits = {name: one.bits_per_byte * len(REFERENCE) * math.log(2) for name, one in first.result.models.items()}
        assert bits == pytest.approx({"good": 1.5 * tokens, "plain": 2 * tokens})
        assert (first.result.winner, first.progress.done, first.progress.total) == ("good", 16, 128)
        assert [lead > 0 for lead in await summary_of(evaluating, "first", "good")] == [True] * 16
        assert first.result.conclusion.startswith("good wins after 16 examples: it needs ")
        assert "cannot see sampling" in first.result.notes[0]
        [reply, *_] = await evaluating.store.read(dataset, series.replies(first.addresses["good"]), 0)
        assert (first.result.models["good"].mean_length, reply.text[:15]) == (len(reply.text), "reply 0 of lora")
        assert sorted(one["seed"] for one in replies_asked(installation, "plain")) == sorted([*range(1, 17)] * 2)
        assert (await eventually(lambda: installation.buckets.last_use.get("good"))).at == 0

        # The same recipe under another id is not asked, and another temperature is.
        warm = {"artifact": "base", "generation_params": GenerationParams(best_of=1, temperature=0.5)}
        await installation.serve("warm", **warm)
        await installation.serve("warm-again", **warm)
        assert (await evaluating.run("second", dataset, ["plain", "good", "warm"])).result.winner == "good"
        assert [one["temperature"] for one in replies_asked(installation, "plain")[32:]] == [0.5] * 16
        asked = len(orders.requests("plain"))
        again = await evaluating.run("third", dataset, ["plain", "good", "warm-again"])
        assert (again.result.models["good"], len(orders.requests("plain"))) == (first.result.models["good"], asked)

        await evaluating.start("blind", await evaluating.dataset(3, None, "prompts"), ["plain", "good"])
        assert "Name a judge" in (await evaluating.ended("blind", "failed")).error.hint
    stored = b"".join(file.read_bytes() for file in nats.log.parent.rglob("*.blk"))
    assert b"good wins after" in stored
    assert not any(text in stored for text in (b"Private question", REFERENCE.encode(), b"reply 0 of"))


@pytest.mark.slow
async def test_it_resumes_after_its_worker_and_its_engine_have_died_and_can_be_cancelled(installation, evaluating):
    dataset, orders, claims = await evaluating.dataset(32, None), installation.orders, installation.buckets.claims
    async with installation.services("deployer"):
        await asyncio.gather(installation.serve("a", **ONE), installation.serve("b", **ONE))
        await installation.serve("judge", kind="scorer")
        orders.give("b", "say", "Another reply.")
        orders.give("b", "hang")
        async with installation.services("evaluator"):
            await evaluating.start("resumed", dataset, ["a", "b"], ("scorer", "judge"))
            await eventually(lambda: sum("replies" in key for key in evaluating.stored(dataset)) == 2)
        # The claim of a worker that was killed.
        await Claims(installation.broker.bucket(catalog.CLAIMS), 0.2).take("evaluate", "resumed")
        orders.lift("b", "hang")
        orders.give("b", "slow")
        os.kill(orders.running("b")[0], signal.SIGKILL)
        async with installation.services("evaluator", max_attempts=2):
            await evaluating.saying("resumed", "Waiting for the engine of b to restart")
            orders.lift("b", "slow")
            result = (await evaluating.ended("resumed")).result
            # The scripted scorer prefers each further input of a request.
            assert (result.winner, result.judgments, len(replies_asked(installation, "a"))) == ("b", 64, 32)
            assert "it has a win rate of 100%" in result.conclusion
            assert [lead > 0 for lead in await summary_of(evaluating, "resumed", "b")] == [True] * 32

            other = await evaluating.dataset(20, name="other")
            orders.give("b", "hang")
            await evaluating.start("cancelled", other, ["a", "b"])
            await eventually(lambda: any("replies" in key for key in evaluating.stored(other)))
            await evaluating.datasets.remove(other)
            await evaluating.evaluations.cancel("cancelled")

            async def released():
                return not await claims.get("evaluate", "cancelled")

            await eventually(released)
            assert (evaluating.stored(other), (await evaluating.ended("cancelled", "cancelled")).result) == ([], None)

            await evaluating.start("lost", await evaluating.dataset(5, name="third"), ["a", "b"])
            await evaluating.saying("lost", "Writing replies")
            await installation.broker.events.append("b", ev.Failed(code="engine_crashed"))
            error = (await evaluating.ended("lost", "failed")).error
            assert error.message == "No candidate can answer. b has failed (engine_crashed)."


@pytest.mark.slow
async def test_two_models_and_their_judge_take_turns_in_room_for_one_engine(installation, evaluating, monkeypatch):
    monkeypatch.setattr(draining, "_ROUTING_DELAY", 0.1)
    monkeypatch.setattr(plan, "_LEAST_AWAKE", 0.3)
    monkeypatch.setattr(plan, "_HELD_BY_EVALUATION", 1.2)
    dataset, orders, names = await evaluating.dataset(4), installation.orders, ("a", "b", "judge")
    # With the default `evict_after`, and a checker whose measurements would rather wait for the evaluation.
    async with installation.services("deployer", "checker", "evaluator", engine_memory=3 * GIB, stress_requests=1):
        for name, text in zip(names, ("One.", "Two.", "A"), strict=True):
            orders.give(name, "say", text)
            await installation.upload(name, **ONE)
        await evaluating.start("turns", dataset, ["a", "b", "gone"], ("chat", "judge"))
        await evaluating.saying("turns", "to wake. ")
        result = (await evaluating.ended("turns")).result
        starts = [len(orders.starts(name)) for name in names]
        assert await summary_of(evaluating, "turns", "b") == [0] * 4
        assert max(starts) == 2
        assert (result.winner, result.judgments, result.first_position_rate) == (None, 8, 1)
        assert (
            result.conclusion
            == "There is no winner: 4 examples did not tell a and b apart. gone could not be evaluated."
        )
        assert (await evaluating.run("repeat", dataset, ["a", "b"], ("chat", "judge"))).result.models == result.models
        assert [len(orders.starts(name)) for name in names] == starts


async def test_beside_a_judge_only_the_first_rounds_references_are_read(installation, evaluating):
    dataset = await evaluating.dataset(40)
    async with installation.services("deployer", "evaluator"):
        await asyncio.gather(installation.serve("a", **ONE), installation.serve("judge", kind="scorer"))
        result = (await evaluating.run("judged", dataset, ["a"], ("scorer", "judge"))).result
    kinds = Counter(key.partition("/")[0] for key in evaluating.stored(dataset))
    assert kinds == {"examples": 3, "replies": 3, "scores": 3, "likelihoods": 1}
    assert (result.models["a"].bits_per_byte > 0, "of the first 16 examples" in result.notes[0]) == (True, True)


@pytest.mark.slow
async def test_a_chat_that_a_model_refuses_is_stored_as_unanswered_and_a_lost_tokenizer_is_not(
    installation, evaluating
):
    dataset, strict = await evaluating.dataset(2), GenerationParams(max_input_tokens=4, overflow="refuse")
    async with installation.services("deployer", "evaluator"):
        await installation.serve("strict", generation_params=strict)
        assert (await evaluating.run("refused", dataset, ["strict"])).result.models["strict"].unanswered == 2

        await installation.serve("lost")
        ref, stored = (
            (await installation.broker.events.state("lost")).require(ev.Uploaded).artifact,
            evaluating.stored(dataset),
        )
        await asyncio.to_thread(installation.store.remove, ref, "tokenizer.json")
        for copy in installation.settings.home.glob(f"cache/*/{ref.address}*/files/tokenizer.json"):
            copy.unlink()
        await evaluating.start("unread", dataset, ["lost"])
        assert (await evaluating.ended("unread", "failed")).error.code == "artifact_missing"
    assert evaluating.stored(dataset) == stored


async def test_it_yields_to_chats_on_the_same_engine_and_then_fills_the_batch(installation, evaluating):
    dataset, orders, uses = await evaluating.dataset(32), installation.orders, installation.buckets.last_use
    async with installation.services("deployer", "evaluator"):
        await installation.serve("prod", **PLAIN)
        await installation.serve("new", **GOOD)
        orders.give("prod", "hang")
        await uses.put("prod", LastUse(at=time.time() + 3600))
        await evaluating.start("polite", dataset, ["new"])
        await evaluating.saying("polite", "Going slowly, because the engine of new has live chats")
        # Its own use is noted once a second, which gave it time to send more.
        await eventually(lambda: uses.get("new"))
        assert 1 <= orders.chats_by_pid("prod").total() <= 2
        await uses.delete("prod")
        await eventually(lambda: orders.chats_by_pid("prod").total() > 4)
        orders.lift("prod", "hang")
        assert "new is the only model" in (await evaluating.ended("polite")).result.conclusion


@pytest.mark.slow
async def test_a_reply_that_its_reward_model_did_not_choose_is_not_stored(installation, evaluating):
    dataset, orders = await evaluating.dataset(2), installation.orders
    async with installation.services("deployer", "evaluator", max_attempts=1000):
        await installation.serve("reward", kind="scorer")
        await installation.serve("a", asked={"reward_model": "reward"})
        orders.give("reward", "fail", "1000")
        await evaluating.start("rewarded", dataset, ["a"])
        await evaluating.saying("rewarded", "The reward model of a, reward, gave no scores")
        assert not any("replies" in key for key in evaluating.stored(dataset))
        orders.give("reward", "fail", "0")
        address = (await evaluating.ended("rewarded")).addresses["a"]
    # By log-probability it would be the second of the eight.
    assert [one.text for one in await evaluating.store.read(dataset, series.replies(address), 0)] == ["reply 7"] * 2
