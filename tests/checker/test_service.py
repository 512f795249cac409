import os
import signal

from tokenizers import Tokenizer

from modelyard.domain.chat.formatter import Formatter
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams
from tests.support.waiting import eventually


async def test_the_check_uses_the_submissions_formatter_and_parameters(installation, tmp_path):
    params = GenerationParams(temperature=0.3, best_of=3, max_input_tokens=200, stopping_words=["END"])
    async with installation.services("deployer", "checker", stress_requests=12):
        await installation.upload("a", generation_params=params, formatter=Formatter(response_template="SPEAK:"))
        report = await installation.event("a", ev.Checked)
    assert (report.requests, report.failures, report.rounds) == (12, 0, 1)
    assert 0 < report.percentiles["5"] <= report.percentiles["50"] <= report.percentiles["99"]
    chats = installation.orders.requests("a")[1:]
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert [(chat["temperature"], chat["n"], chat["stop"]) for chat in chats] == [(0.3, 3, ["END"])] * 12
    assert all(tokenizer.decode(chat["prompt"]).endswith("SPEAK:") for chat in chats)
    assert 190 < max(len(chat["prompt"]) for chat in chats) <= 200


async def test_a_round_with_a_failure_is_repeated_up_to_the_limit(installation):
    installation.orders.give("flaky", "fail", "1")
    installation.orders.give("bad", "fail", "100")
    async with installation.services("deployer", "checker", stress_rounds=2):
        await installation.upload("flaky")
        await installation.upload("bad")
        assert (await installation.event("flaky", ev.Checked)).rounds == 2
        failed = await installation.event("bad", ev.Failed)
    assert (failed.stage, failed.code, "scripted failure" in failed.message) == ("check", "stress_failed", True)
    assert len(installation.orders.requests("bad")) == 1 + 2 * 5


async def test_a_request_past_the_timeout_is_a_failure(installation):
    installation.orders.give("a", "hang")
    async with installation.services("deployer", "checker", stress_rounds=1, stress_requests=1, stress_timeout=0.2):
        await installation.upload("a")
        assert "within 0.2 s" in (await installation.event("a", ev.Failed)).message


async def test_an_engine_that_dies_in_a_round_is_waited_for(installation):
    installation.orders.give("a", "hang")
    async with installation.services("deployer", "checker", stress_rounds=2):
        await installation.upload("a")
        await eventually(lambda: len(installation.orders.requests("a")) == 2)
        os.kill(*installation.orders.running("a"), signal.SIGKILL)
        installation.orders.lift("a", "hang")
        assert (await installation.event("a", ev.Checked)).rounds == 2


async def test_a_scorer_is_checked_with_scoring_requests(installation):
    async with installation.services("deployer", "checker"):
        await installation.upload("a", kind="scorer")
        await installation.event("a", ev.Checked)
    assert ["input" in request for request in installation.orders.requests("a")] == [True] * 6
