"""Grammars over the kinds of tokenizer that models have. test_contract.py shows them at work in an engine."""

import json
import random

import pytest
import transformers

from modelyard.inference.engine_options import Decoding, request_fields
from modelyard_engine.generation.grammars import Grammars
from modelyard_engine.prompts import Prompts

ANSWER = {"città": "東京", "n": [1, 20]}
PIECES = ["▁", "{", '"', ":", '{"', "▁{", '▁"', "t", "tt"]
MERGES = [("{", '"'), ("▁", "{"), ("▁", '"'), ("t", "t")]


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "GemmaTokenizer"])
async def test_a_tokenizer_with_byte_fallback_spells_the_schemas_only_answer(kind):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = getattr(transformers, kind)(vocab=vocabulary, merges=MERGES, bos_token="<s>", eos_token="</s>")
    grammar = request_fields(Decoding({"const": ANSWER}))["structured_outputs"]["grammar"]
    # The head has more rows than there are tokens.
    width = len(tokenizer) + 40
    constraint = await Grammars(Prompts(tokenizer, width, 100), frozenset()).compile(grammar)
    reply, draws = [], random.Random(0)
    while constraint.end_token not in reply:
        allowed = (~constraint.forbidden_after(reply, width)).nonzero()[:, 0].tolist()
        assert max(allowed) < len(tokenizer)
        reply.append(draws.choice(allowed))
    assert json.loads(tokenizer.decode(reply[:-1])) == ANSWER
