"""The prompts of real models' templates, against transformers."""

import random

import pytest

from modelyard.domain.chat.conversation import Conversation
from tests.shared.inference.templates.samples import (
    VARIABLES,
    WEATHER,
    prompt_of,
    tokenizer_for,
    tool_round,
    turns,
    vocabulary_for,
)

pytestmark = pytest.mark.slow

TEXTS = ["Hello", " spaced out \n", 'a "quoted" <b>tag</b> {{ 1 }} \\', "héllo 🙂 你好", "two\n\nlines [", "1 <"]
KWARGS = [{}, {}, {"enable_thinking": False}, {"enable_thinking": True}, {"reasoning_effort": "high"}]


def generated(chance):
    messages, has_tools = [], chance.random() < 0.3
    for number in range(chance.randint(1, 6)):
        (turn,) = turns(f"{chance.choice('suuaa')}:T{number}x {chance.choice(TEXTS)}")
        if turn["role"] == "assistant" and chance.random() < 0.5:
            thought = {"content": f"<think>\nHm.\n</think>\n\n{turn['content']}"}
            turn |= chance.choice([thought, {"reasoning_content": "Hm."}])
        messages.append(turn)
        if has_tools and turn["role"] == "user":
            messages += tool_round(*(f"call{number}000{one}" for one in range(chance.randint(1, 2))))
    return Conversation(messages, [WEATHER] if has_tools else [], chance.choice(KWARGS))


def ordinary():
    chats = [("u:Hi",), ("s:Be brief.", "u:Hi", "a:Hello", "u:Bye"), ("s:Be brief.", "a:Hello", "u:Hi")]
    tools = Conversation([*turns("s:Be brief.", "u:Rain?"), *tool_round("abcdefghi")], [WEATHER])
    return [*(Conversation(turns(*words)) for words in chats), tools]


@pytest.fixture(scope="module")
def sources(outside_data):
    found = {file.stem: file.read_text() for file in sorted((outside_data / "chat-templates").glob("*.jinja"))}
    assert len(found) > 50
    return found


def reference_for(source):
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer_for(source), chat_template=source, **VARIABLES)

    def reference(chat, generation_prompt=True):
        """None if the template refuses."""
        options = {"tools": chat.tools or None, "add_generation_prompt": generation_prompt, **chat.template_kwargs}
        try:
            text = tokenizer.apply_chat_template(chat.messages, tokenize=False, **options)
        except Exception:
            return None
        return text, tokenizer(text, add_special_tokens=False).input_ids

    return reference


async def test_a_prompt_is_that_of_transformers_and_a_refused_chat_is_repaired(prompter, sources):
    compared = repaired = 0
    for name, source in sources.items():
        reference, chance = reference_for(source), random.Random(name)
        for chat in [*ordinary(), *(generated(chance) for _ in range(25))]:
            kind = "scorer" if chat.messages[-1]["role"] == "assistant" and chance.random() < 0.5 else "chat"
            if expected := reference(chat, kind == "chat"):
                if expected[1]:
                    assert (await prompt_of(prompter, source, chat, kind=kind))[:2] == expected, (name, chat)
                    compared += 1
            elif not chat.tools or "tool_calls" in source:
                text = (await prompt_of(prompter, source, chat, kind=kind)).text
                said = [turn["content"][:3] for turn in chat.messages if turn["role"] == "user"]
                assert all(one in text for one in said), (name, chat)
                repaired += 1
    assert compared > 1000 and repaired > 100


async def test_a_truncated_prompt_is_that_of_the_newest_turns(prompter, sources):
    history = turns(*(f"{'ua'[number % 2]}:Turn {number}." for number in range(41)))
    for name, source in sources.items():
        head = turns("s:Be brief.")
        whole, kept = [await prompt_of(prompter, source, head + history[start:]) for start in (0, 30)]
        cut = await prompt_of(prompter, source, head + history, len(kept.tokens) + 3)
        assert (cut.text, cut.dropped) == (kept.text, len(whole.tokens) - len(kept.tokens)), name

        special = vocabulary_for(source).special
        tame, wild = [await prompt_of(prompter, source, turns(f"u:{text}")) for text in ("Hi", "".join(special))]
        placed = [[one for one in prompt.tokens if one in special.values()] for prompt in (tame, wild)]
        assert placed[0] == placed[1], name
