import random
from unittest.mock import patch

import pytest

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.messages import Chat, Message
from modelyard.errors import SubmissionError
from modelyard.inference.templates.tokens import TemplateTokens
from tests.shared.inference.templates.samples import (
    ALTERNATING,
    LENIENT,
    WEATHER,
    prompt_of,
    read_back,
    tool_round,
    turns,
)


async def length_of(prompter, chat):
    return len((await prompt_of(prompter, LENIENT, chat)).tokens)


@pytest.mark.parametrize("seed", range(5))
async def test_as_many_of_the_newest_exchanges_stay_as_fit_and_the_rest_is_counted(prompter, seed):
    chance = random.Random(seed)
    head = turns("s:Be brief.")
    history = turns(*(f"{'ua'[at % 2]}:{chance.choice('a你') * chance.randint(1, 60)}" for at in range(21)))
    choices = [await prompt_of(prompter, ALTERNATING, head + history[start:]) for start in range(0, 21, 2)]
    for limit in [len(one.tokens) + more for one in choices[:-1] for more in (-1, 0)]:
        expected = next(one for one in choices if len(one.tokens) <= limit)
        prompt = await prompt_of(prompter, ALTERNATING, head + history, limit)
        assert prompt[:3] == (*expected[:2], len(choices[0].tokens) - len(expected.tokens))


async def test_a_native_chat_keeps_its_prompt_field_and_its_roles_alternate(prompter):
    history = [Message(sender=["bot", "user"][at % 2], message=str(at)) for at in range(8)]
    expected = ["s:M", "u:P", "a:6", "u:7"]
    limit = await length_of(prompter, turns(*expected)) + 12
    prompt = await prompt_of(prompter, LENIENT, Chat(memory="M", prompt="P", chat_history=history), limit)
    assert read_back(prompt.text) == expected


async def test_a_tool_loop_keeps_the_question_and_loses_calls_together_with_their_results(prompter):
    question, newest = turns("u:Rain?"), tool_round("c", "d")
    limit = await length_of(prompter, question + newest) + 40
    chat = [*turns("u:Hi", "a:Hello"), *question, *tool_round("a", "b"), *newest]
    assert (await prompt_of(prompter, LENIENT, chat, limit))[:2] == (
        await prompt_of(prompter, LENIENT, question + newest)
    )[:2]


async def test_reasoning_that_the_template_leaves_out_takes_no_room(prompter):
    source = LENIENT.replace("turn.content", "turn.content.split('</think>')[-1]")
    prompt = await prompt_of(prompter, source, turns("u:1", f"a:{'Hm. ' * 50_000}</think>2", "u:3"), 60)
    assert (read_back(prompt.text), prompt.dropped) == (["u:1", "a:2", "u:3"], 0)


async def test_a_message_that_is_too_long_by_itself_keeps_its_end_inside_its_turn(prompter):
    chat = turns("s:Be brief.", "u:1", "a:2", f"u:{'x' * 500}END")
    prompt = await prompt_of(prompter, LENIENT, chat, 100)
    system, user = read_back(prompt.text)
    assert (system, user[-4:], len(prompt.tokens)) == ("s:Be brief.", "xEND", 100)
    assert prompt.dropped == await length_of(prompter, chat) - 100


async def test_a_system_message_that_is_too_long_keeps_its_start_and_leaves_half_to_the_history(prompter):
    prompt = await prompt_of(prompter, LENIENT, turns(f"s:START{'x' * 500}", "u:1", "a:2", "u:3"), 200)
    assert read_back(prompt.text) == [f"s:START{'x' * 95}", "u:1", "a:2", "u:3"]


@pytest.mark.parametrize("seed", range(20))
async def test_a_prompt_never_exceeds_its_limit_and_is_whole_turns(prompter, seed):
    chance = random.Random(seed)
    texts = ["", "word " * 3, "🙂" * 40, "<|close|>" * 30, "long " * 200]
    chat = turns(*(f"{chance.choice('suua')}:{chance.choice(texts)}" for _ in range(chance.randint(1, 6))))
    limit = chance.randint(90, 400)
    prompt = await prompt_of(prompter, ALTERNATING, chat, limit)
    assert len(prompt.tokens) <= limit
    assert prompt.text.startswith("<bos><|open|>") and prompt.text.endswith("<|close|><|open|>assistant ")
    assert prompt.dropped == len((await prompt_of(prompter, ALTERNATING, chat)).tokens) - len(prompt.tokens)


async def test_overflow_refuse_says_how_long_the_prompt_is(prompter):
    chat = turns("u:1", "a:2", "u:3")
    length = await length_of(prompter, chat)
    assert not (await prompt_of(prompter, LENIENT, chat, length, overflow="refuse")).dropped
    with pytest.raises(SubmissionError, match=f"has {length} tokens, and {length - 1} fit") as caught:
        await prompt_of(prompter, LENIENT, chat, length - 1, overflow="refuse")
    assert caught.value.code == "context_length_exceeded"


async def test_tools_that_leave_no_room_are_refused_and_not_cut(prompter):
    with pytest.raises(SubmissionError, match="and 100 fit") as caught:
        await prompt_of(prompter, LENIENT, Conversation(turns("u:Rain?"), [WEATHER]), 100)
    assert "fewer tools" in caught.value.hint


@pytest.mark.parametrize("messages", [1, 9_999])
async def test_little_of_a_huge_chat_is_tokenized_and_the_rest_is_estimated(prompter, messages):
    chat = turns(*(f"{'ua'[at % 2]}:{at:x>{10**6 // messages}}" for at in range(messages)))
    with patch.object(TemplateTokens, "segments", autospec=True, side_effect=TemplateTokens.segments) as segments:
        prompt = await prompt_of(prompter, LENIENT, chat, 500)
    assert sum(len(call.args[1]) for call in segments.call_args_list) < 10**5
    assert read_back(prompt.text)[-1].endswith(f"x{messages - 1}")
    assert prompt.dropped == pytest.approx(10**6 + 9.5 * messages, rel=0.1)
