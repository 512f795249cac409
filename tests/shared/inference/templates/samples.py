"""Model-written templates, a tokenizer of bytes for any template, and a short notation for conversations."""

import re
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.submissions.recipe import Recipe
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.vocabulary import Vocabulary

VARIABLES = {"bos_token": "<bos>", "eos_token": "<eos>"}
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
LENIENT = (
    "{{ bos_token }}{% if tools %}<|open|>tools {{ tools | tojson }}<|close|>{% endif %}{{ note }}"
    "{% for turn in messages %}<|open|>{{ turn.role }} {{ turn.content | trim }}"
    "{% for call in turn.tool_calls %}<|call|>{{ call.function | tojson }}{% endfor %}<|close|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant {% endif %}"
)
ALTERNATING = (
    "{% for turn in messages[(messages[0].role == 'system') | int :] %}"
    "{% if turn.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "{% endfor %}" + LENIENT
)
WITHOUT_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system.') }}{% endif %}" + ALTERNATING
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name."}},
            "required": ["city"],
        },
    },
}


@cache
def tokenizer_for(source):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({one: number for number, one in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    control = re.findall(r"<\|[^\s<>|+]+\|?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", source)
    tokenizer.add_special_tokens([*VARIABLES.values(), *sorted(set(control))])
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in ("<think>", "</think>")])
    return tokenizer


@cache
def vocabulary_for(source):
    return Vocabulary(tokenizer_for(source).to_str())


def recipe_of(source, limit=100_000, kind="chat", overflow=None, **fields):
    params = GenerationParams(max_input_tokens=limit, overflow=overflow)
    template = ChatTemplate(source=source, variables=VARIABLES, **fields)
    return Recipe(kind, "chat_template", PRESETS["plain"], None, template, params)


async def prompt_of(prompter, source, chat, *args, **options):
    chat = Conversation(chat) if isinstance(chat, list) else chat
    return await prompter.build(vocabulary_for(source), recipe_of(source, *args, **options), chat)


def turns(*words):
    """`u:Hello` is a user's turn."""
    return [{"role": ROLES[word[0]], "content": word[2:]} for word in words]


def call_of(name, city="Oslo"):
    return {"id": name, "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


def tool_round(*names, **fields):
    calls = {"role": "assistant", "content": "", "tool_calls": [call_of(name) for name in names], **fields}
    return [calls, *({"role": "tool", "content": f"Rain for {name}.", "tool_call_id": name} for name in names)]


def read_back(text):
    """The turns of a prompt that LENIENT wrote, in the notation of `turns`."""
    return [f"{role[0]}:{content}" for role, content in re.findall(r"(?s)<\|open\|>(\w+) (.*?)<\|close\|>", text)]
