import pytest

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.scorers import reward_of
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import SubmissionError
from modelyard.inference.vocabulary import Vocabulary
from tests.support.buckets import Buckets
from tests.support.waiting import eventually

HI = {"chat_history": [{"sender": "user", "message": "hi"}]}


def test_a_reward_is_the_one_score_or_the_last_labels_log_odds():
    assert [reward_of(scores) for scores in ([-2], [1, 4], [1000, 1000, 1000])] == pytest.approx(
        [-2, 3, -0.693], abs=1e-3
    )


async def test_a_scorer_picks_among_one_calls_candidates_by_the_reward_formatter_within_its_limit(api, installation):
    formatter = {"memory_template": "", "prompt_template": "", "bot_template": "[{message}]"}
    async with installation.services("deployer"):
        await installation.serve("judge", kind="scorer", generation_params=GenerationParams(max_input_tokens=30))
        await installation.serve("a", asked={"reward_model": "judge", "reward_formatter": formatter})
        before = len(installation.orders.requests("a")), len(installation.orders.requests("judge"))
        reply = await api.ok("POST", "/models/a/chat", {"chat_history": [{"sender": "user", "message": "word " * 200}]})
    [asked], [judged] = (
        installation.orders.requests("a")[before[0] :],
        installation.orders.requests("judge")[before[1] :],
    )
    assert (asked["n"], reply["model_output"], reply["reward_model"], reply["degraded"]) == (
        8,
        "reply 7",
        "judge",
        None,
    )
    assert reply["candidates"] == [{"text": f"reply {n}", "score": n + 0.5} for n in reversed(range(8))]
    vocabulary = Vocabulary(installation.tokenizer.decode())
    for n, tokens in enumerate(judged["input"]):
        assert len(tokens) <= 30
        assert vocabulary.decode(tokens).removesuffix(vocabulary.decode(vocabulary.closing)).endswith(f"[reply {n}]")


async def test_a_scorer_that_is_down_degrades_to_the_default_and_the_reply_says_so(api, installation):
    api.settings.default_reward_model = "usual"
    async with installation.services("deployer"):
        for name in ("judge", "usual"):
            await installation.serve(name, kind="scorer")
        await installation.serve("a", asked={"reward_model": "judge"})
        await installation.serve("b")
        assert (await api.ok("POST", "/models/b/chat", HI))["reward_model"] == "usual"
        installation.orders.give("judge", "broken")
        reply = await api.ok("POST", "/models/a/chat", HI)
        assert (reply["model_output"], reply["reward_model"], "judge" in reply["degraded"]) == (
            "reply 7",
            "usual",
            True,
        )

        for name, user in (("judge", "scorer of a"), ("usual", "operator")):
            for verb in ("teardown", "deactivate"):
                status, answer = await api.call("POST", f"/models/{name}/{verb}")
                assert (status, answer["error"]["code"], user in answer["error"]["message"]) == (
                    409,
                    "scorer_in_use",
                    True,
                )
        await api.ok("POST", "/models/usual/teardown?force=true")
        reply = await api.ok("POST", "/models/a/chat", HI)
        assert (reply["model_output"], reply["reward_model"]) == ("reply 1", "logprob")
        assert "usual is inactive" in reply["degraded"]
        await api.ok("POST", "/models/a/teardown")
        await api.ok("POST", "/models/judge/teardown")


async def test_a_submission_waits_for_its_scorer_holding_no_room_and_fails_if_the_scorer_does(api, installation):
    async def waiting(name):
        record = await api.ok("GET", f"/models/{name}")
        return record["stage"] == "waiting" and "its scorer" in record["progress"]["detail"]

    async with installation.services("deployer"):
        for scorer, user in (("good", "a"), ("bad", "b")):
            await installation.upload(scorer, kind="scorer")
            await installation.event(scorer, ev.Deployed)
            await installation.upload(user, asked={"reward_model": scorer})
            await eventually(lambda user=user: waiting(user))
        held = (await Buckets(installation.broker).ledger.get(SINGLE_ROW)).reservations
        assert [entry.engine_id for entry in held if entry.devices] == ["good", "bad"]

        await installation.pass_checks("good")
        await installation.broker.events.append("bad", ev.Failed.of("check", SubmissionError("stress_failed", "Slow.")))
        await installation.event("a", ev.Deployed)
        failed = await installation.event("b", ev.Failed)
        assert (failed.code, "stress_failed" in failed.message, installation.orders.starts("b")) == (
            "scorer_failed",
            True,
            [],
        )

        await installation.upload("c", asked={"reward_model": "nobody"})
        assert (await installation.event("c", ev.Failed)).code == "scorer_not_found"
    for name, code in (
        ("nobody", "scorer_not_found"),
        ("bad", "scorer_failed"),
        ("a", "not_a_scorer"),
        ("a/b", "invalid_submission"),
    ):
        assert await api.refused("POST", "/models/submit", {"model_repo": "a/b", "reward_model": name}) == (422, code)
