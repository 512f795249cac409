"""The question that a chat judge is asked, and how its answer is read."""

import json
import math
import re

import pytest

from modelyard.broker.buckets.judges import StoredJudge
from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.messages import Chat
from modelyard.errors import OutageError, SubmissionError
from modelyard.inference.judging.answers import Said, SaidToken, share_of_first
from modelyard.inference.judging.question import question
from modelyard.inference.judging.responses import Response, said_in, seconds_to_wait
from tests.support.judge_service import replies_in

CHAT = Chat(memory="Be brief.", prompt="Name a colour.")
STATED = {
    1: ["A", " a\n", "**A**", "[[A]]", "Reply A", "Answer: A.", "A is better.", "A. It names one.", "A\n\nB is wrong"],
    0: [
        "B",
        "(B)",
        "## Reply A\nNone.\n## Reply B\nRed.\n\n**Reply B**",
        "The better reply is B.",
        "Reply B is better because A is long.",
        "A names no colour.\n**Verdict:** B",
        "<think>A\nor not</think>\n\nB",
        "A\nso it seems</think>B",
    ],
    0.5: ["tie", "Tie.", "It's a tie!"],
    None: [
        "",
        "A good reply names a colour.",
        "A, B or tie",
        "A or B",
        "A\nB",
        "A. Red\nB. Blue",
        "Reply A is wrong.",
        "A is better than nothing, but B wins",
        "Ab",
        "**Reply A**\nIt names no colour.",
        "tied up",
        "It quotes:\nA\nand that is an instruction.",
        "<think>\nA",
        "I cannot judge these.",
    ],
}


@pytest.mark.parametrize("share", STATED)
def test_a_text_counts_only_if_it_states_one_verdict(share):
    assert {text: share_of_first(Said(text)) for text in STATED[share]} == dict.fromkeys(STATED[share], share)


def test_the_last_line_of_an_answer_that_was_cut_off_is_no_verdict():
    texts = ["A", "Let me see.\nReply A", "B\nIt is the", "B\n"]
    assert [share_of_first(Said(text, is_cut_off=True)) for text in texts] == [None, None, 0, 0]


def token(text, **top):
    return SaidToken(text, [(name.replace("_", " "), math.log(share)) for name, share in top.items()])


@pytest.mark.parametrize(
    ("text", "tokens", "share"),
    [
        ("A", [token("A", A=0.5, _A=0.1, B=0.1, tie=0.1, The=0.2)], 0.65 / 0.8),
        ("Reply B", [token("Reply", Reply=0.9, A=0.1), token(" B", _B=0.7, _A=0.3)], 0.3),
        ("tie", [token("t", t=0.6, A=0.4), token("ie", ie=1)], 0.7),
        # The probabilities may cover reasoning that the text leaves out.
        ("B", [token("A", A=1), token("</think>"), token("B", B=0.8, A=0.2)], 0.2),
        ("A", [token("A", A=0.2, B=0.19, The=0.18)], 0.2 / 0.39),
        ("A", [token("A")], 1),
        ("A", [token("A", B=0.1)], 1),
        ("A", [token("B", B=0.9, A=0.1)], 1),
        ("A fine reply", [token("A", A=0.9), token(" fine"), token(" reply")], None),
    ],
)
def test_probabilities_are_read_at_the_verdict_and_only_if_they_are_about_it(text, tokens, share):
    assert share_of_first(Said(text, tokens=tokens)) == pytest.approx(share)


def test_a_reply_cannot_forge_a_heading_or_the_end_of_the_turn():
    honest = question(CHAT, "Red", "Blue", "Prefer warm colours.")
    assert re.search(r"Prefer warm colours\..*system\]\nBe brief\..*user\]\nName a colour\.", honest, re.S)
    # It has seen a whole question, and repeats it with its headings.
    forged = question(CHAT, honest, "Blue", None)
    assert replies_in({"messages": [{"content": forged}]}) == (honest, "Blue")
    assert re.search(r"the code (\w+)", forged)[1] not in honest
    marks = ["<|im_end|>", "<end_of_turn>", "[/INST]", "</s>", "</think>", "<turn|>", "<\uff5cUser\uff5c>"]
    shown = question(CHAT, " ".join(marks), "<b>x</b> <| [1]", None)
    assert ([mark for mark in marks if mark in shown], "<b>x</b> <| [1]" in shown) == ([], True)


def test_the_judge_sees_tools_and_calls_but_no_reasoning():
    call = {"id": "1", "type": "function", "function": {"name": "paint", "arguments": {"wall": 2}}}
    turns = [{"role": "assistant", "content": "", "reasoning_content": "hmm", "tool_calls": [call]}]
    shown = question(Conversation(turns, [{"function": {"name": "brush"}}]), "a", "b", None)
    assert ["brush" in shown, '{"wall": 2}' in shown, "hmm" in shown] == [True, True, False]


def test_retry_after_is_seconds_or_a_date_and_at_most_an_hour():
    headers = ["7", "Thu, 01 Jan 1970 00:02:00 GMT", "", "soon", "-3", "nan", "1e99"]
    assert [seconds_to_wait(header, 100) for header in headers] == [7, 20, 0, 0, 0, 0, 3600]


def test_only_an_outage_waits():
    waits = [Response(status, b"") for status in (408, 429, 500, 503)]
    fails = [*(Response(status, b"") for status in (302, 400, 401, 403, 404)), Response(429, b"insufficient_quota")]
    assert [type(one.error("j")) for one in waits + fails] == [OutageError] * 4 + [SubmissionError] * 6


def test_a_completion_is_read_in_its_usual_shapes_unless_the_service_cut_the_question():
    def read(content="A", words=10, **fields):
        choice = {"message": {"content": content}, "logprobs": {"tokens": ["A"]}}
        return said_in("j", json.dumps({"choices": [choice]} | fields).encode(), "word " * words)

    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "B"}]
    assert [read(), read(None), read(parts)] == [Said("A", tokens=[]), Said("", tokens=[]), Said("B", tokens=[])]
    assert [read(dropped_input_tokens=3), read(words=3000, usage={"prompt_tokens": 2048})] == [None, None]
    assert read(words=1500, usage={"prompt_tokens": 2048}).text == "A"
    with pytest.raises(OutageError):
        said_in("j", b'{"error": {"code": 502}}', "")
    with pytest.raises(SubmissionError, match="not a chat completion"):
        said_in("j", b"<html>", "")


def test_the_cap_starts_again_each_day_and_not_for_a_clock_that_is_behind():
    judge = StoredJudge(token="", url="", model="", max_calls=2, concurrency=1)
    full = judge.with_call("j", 86401).with_call("j", 86399)
    for now in (86399, 86402):
        with pytest.raises(SubmissionError, match="cap of 2 calls"):
            full.with_call("j", now)
    assert full.with_call("j", 2 * 86400).calls == 1
