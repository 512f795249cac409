"""An artifact, as it is stored, is served by both engines."""

import asyncio

import aiohttp
import pytest
import torch
from transformers import AutoModelForCausalLM

from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.engine_client import EngineClient
from tests.engine.running import NAME, Engine, engine_spec
from tests.support.models import edit_json, load_weights, save_weights, tiny_llama
from tests.support.vllm import vllm_command

PROMPT = [1, 267, 78, 81, 344, 300]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["builtin", "vllm"])
async def test_an_engine_serves_the_head_that_was_trained_despite_a_tied_flag(uploader, tmp_path, engine):
    command = vllm_command() if engine == "vllm" else None
    folder = tiny_llama(tmp_path / "model")
    weights = load_weights(folder)
    # A head that is sure of itself. With the embedding in its place, no token is much likelier than 1 in 512.
    save_weights(folder, weights | {"lm_head.weight": 8 * weights["lm_head.weight"]}, shards=2)
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).max()
    edit_json(folder / "config.json", tie_word_embeddings=True)
    artifact = await uploader.artifact(folder)

    with Engine(engine_spec(engine=engine, quantization="fp8"), artifact, tmp_path / "log", command) as running:
        await asyncio.to_thread(running.ready)
        async with aiohttp.ClientSession() as session:
            params = GenerationParams(temperature=0, max_output_tokens=1)
            reply, *_ = await EngineClient(session, running.url, NAME).complete(PROMPT, params, timeout=120)
    assert reply.token_logprobs[0] == pytest.approx(expected.item(), abs=0.2)
