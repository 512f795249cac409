"""Replies from a real engine, whose model recites one reply of each family with real special tokens."""

import json
import os
from itertools import pairwise

import aiohttp
import pytest

from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.engine_client import EngineClient
from modelyard.inference.prompt import Prompt
from modelyard.inference.replies.assembly import joined
from modelyard.inference.replies.options import Options
from modelyard.inference.replies.sampler import Sampler
from modelyard.inference.replies.writer import Writer
from modelyard.inference.vocabulary import Piece, Vocabulary
from tests.engine.running import NAME, Engine, engine_spec
from tests.support.models import TINY, save_tokenizer
from tests.support.vllm import vllm_command

pytestmark = pytest.mark.slow
# The first token is the prompt. The model sees only the last token, so no token has two successors.
SCRIPTS = {
    "think": ["<qwen>", "<think>", "Hm.\nSo.", "</think>", "\n\n", "Yes.", "\nMore.", "<|im_end|>"],
    "harmony": ["<oss>", "<|channel|>", "analysis", "Ah.\nSo.", "<|end|>", "<|start|>", "final", "<|message|>", "Yes."],
    "gemma4": [
        *("<gemma>", "<|channel>", "thought\n", "Oh.\nSo.", "<channel|>"),
        *("<|tool_call>", "call:pick{size:2}", "<tool_call|>", "<|tool_response>"),
    ],
}
# It has references of its own, which have to survive inside the schema of a list of calls.
SIZE = {"properties": {"size": {"$ref": "#/$defs/size"}}, "required": ["size"], "$defs": {"size": {"enum": [7]}}}
TOOLS = [{"type": "function", "function": {"name": "pick", "parameters": SIZE}}]


def reciting_model(folder):
    import transformers
    from tokenizers import Tokenizer

    save_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = [word for script in SCRIPTS.values() for word in script]
    tokenizer.add_special_tokens([word for word in words if "|" in word])
    tokenizer.add_tokens([word for word in words if "|" not in word])
    tokenizer.save(str(folder / "tokenizer.json"))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY)).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" not in name:
            weight.zero_()
    pairs = [pair for script in SCRIPTS.values() for pair in pairwise(map(tokenizer.token_to_id, script))]
    for axis, (token, successor) in enumerate(pairs):
        model.model.embed_tokens.weight[token, axis] = 1
        model.lm_head.weight[successor, axis] = 4
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = reciting_model(tmp_path_factory.mktemp("reciting"))
    command = vllm_command() if "vllm" in os.environ.get("MODELYARD_TEST_CLIENTS", "") else None
    with Engine(engine_spec(engine="vllm" if command else "builtin"), folder, folder / "log", command) as started:
        yield started.ready(), Vocabulary((folder / "tokenizer.json").read_text())


class OneReplica:
    def __init__(self, client):
        self.client = client

    def call(self, _submission_id, _conversation, timeout, ask):
        return ask(self.client, timeout)

    stream = call


@pytest.fixture
async def reply(engine):
    running, vocabulary = engine

    async def reply(family, tools=(), stopping_words=(), **options):
        """Two candidates and a stream, which have to agree."""
        template = ChatTemplate(source="", reasoning_format=family, tool_format=family.replace("think", "hermes"))
        prompt = Prompt(SCRIPTS[family][0], vocabulary.encode([Piece(SCRIPTS[family][0], True)]))
        params = GenerationParams(best_of=2, max_output_tokens=300, stopping_words=list(stopping_words))
        sampler = Sampler(replica, NAME, "", 120, [vocabulary.special["<|tool_response>"]])
        writer = Writer(sampler, vocabulary, template, prompt, params, tools, Options(seed=1, **options))
        replies = [*await writer.candidates(), joined([part async for part in writer.stream(1)])]
        [agreed] = {
            (one.reasoning, one.text.replace(" ", ""), *{call[1:] for call in one.calls}, one.finish_reason)
            for one in replies
        }
        return agreed, replies[0]

    async with aiohttp.ClientSession() as session:
        replica = OneReplica(EngineClient(session, running.url, NAME))
        yield reply


@pytest.mark.parametrize(("family", "reasoning"), [("think", "Hm.\nSo."), ("harmony", "Ah.\nSo.")])
async def test_stopping_words_log_probabilities_and_grammars_apply_to_the_answer(reply, engine, family, reasoning):
    assert (await reply(family, stopping_words=["\n"]))[0] == (reasoning, "Yes.", "stop")
    _, whole = await reply(family, top_logprobs=2)
    assert engine[1].decode([token.id for token in whole.tokens]) == whole.text == "Yes.\nMore."
    schema = SIZE | {"type": "object", "additionalProperties": False}
    assert (await reply(family, json_schema=schema))[0] == (reasoning, '{"size":7}', "stop")
    for parallel in (False, True):
        called, _ = await reply(family, TOOLS, must_call=["pick"], parallel_calls=parallel)
        assert called == (reasoning, "", ("pick", json.dumps({"size": 7})), "tool_calls")


async def test_a_call_in_special_tokens_is_read_and_a_strict_tool_gets_only_what_its_schema_allows(reply):
    assert (await reply("gemma4", TOOLS))[0] == ("Oh.\nSo.", "", ("pick", '{"size": 2}'), "tool_calls")
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert (await reply("gemma4", strict))[0] == ("Oh.\nSo.", "", ("pick", '{"size": 7}'), "tool_calls")
