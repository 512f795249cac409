import os
import signal
from datetime import UTC, datetime

from tokenizers import Tokenizer

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.evaluations import Evaluations
from modelyard.domain.chat.formatter import Formatter
from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.evaluations.dataset import Dataset
from modelyard.domain.evaluations.evaluation import Evaluation, JudgeRef
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams
from tests.support.models import CHATML
from tests.support.waiting import eventually

TEMPLATE = {"prompt_format": "chat_template", "chat_template": ChatTemplate(source="Own: " + CHATML)}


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


async def test_a_shared_context_is_checked_through_the_template_at_usual_lengths(installation, tmp_path):
    lengths = dict.fromkeys(("max_input_tokens", "max_output_tokens", "max_context_tokens"), 8192)
    params = GenerationParams(overflow="refuse", best_of=1, **lengths)
    wordy = TEMPLATE | {"chat_template": ChatTemplate(source="Own: " + "#" * 2000 + CHATML)}
    async with installation.services("deployer", "checker", stress_requests=8):
        await installation.upload("a", generation_params=params, **wordy)
        await installation.event("a", ev.Checked)
    chats, tokenizer = installation.orders.requests("a")[1:], Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert {chat["max_tokens"] for chat in chats} == {64}
    assert 2900 < max(len(chat["prompt"]) for chat in chats) <= len(chats[0]["prompt"]) + 1024
    assert all(tokenizer.decode(chat["prompt"]).startswith("Own: ") for chat in chats)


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


async def test_a_scorer_is_checked_with_scoring_requests_through_its_template(installation, tmp_path):
    async with installation.services("deployer", "checker"):
        await installation.upload("a", kind="scorer", **TEMPLATE)
        await installation.event("a", ev.Checked)
    assert ["input" in request for request in installation.orders.requests("a")] == [True] * 6
    text = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).decode(
        installation.orders.requests("a")[1]["input"][0]
    )
    assert (
        text
        == "Own: user\nName one thing to pack for a day's hike.\nassistant\nLet me think about that for a moment.\n"
    )


async def test_a_model_is_measured_after_its_evaluation_unless_an_alias_waits_for_it(installation):
    broker, now = installation.broker, datetime.now(UTC)
    evaluations = Evaluations(broker.bucket(catalog.EVALUATIONS), broker.events)
    dataset = Dataset(name="d", developer_uid="admin", digest="0", rows=1, references=1, size=1, created=now)
    about = {"developer_uid": "admin", "created": now, "dataset": dataset, "judge": JudgeRef(kind="likelihood")}
    await evaluations.create(Evaluation(evaluation_id="e", models=["a", "next"], baseline="a", **about))
    async with installation.services("deployer", "checker", stress_requests=1, profile_seconds=0, score_seconds=0):
        await installation.upload("a")
        await installation.event("a", ev.Checked)
        await installation.upload("next", artifact="a", asked={"alias": "prod"})
        await installation.event("next", ev.Scored)
        assert (await broker.events.state("a")).due == "profile"
        await evaluations.cancel("e")
        await installation.event("a", ev.Scored)
