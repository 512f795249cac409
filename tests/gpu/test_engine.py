"""The built-in engine, started as the deployer starts it, against transformers and PEFT in float32 on the CPU."""

import asyncio

import numpy as np
import pytest
import transformers

from modelyard.domain.engines.sizing import ADAPTER_SLOTS
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.engine_client import EngineClient
from modelyard.inference.engine_options import Decoding
from modelyard_uploader.planning.schemes import variants
from tests.engine.checkpoints import PROMPT, SMALL, Reference
from tests.engine.running import NAME, Engine, engine_spec
from tests.gpu.building import build, examine
from tests.support.adapters import save_adapter
from tests.support.models import tiny_llama, tiny_model

TIMEOUT = 120
SAMPLING = GenerationParams(top_k=0, stopping_words=[], best_of=4, max_output_tokens=24)
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
# The mean error of a log-probability. It allows for 16 bits; the wrong adapter is off by more than twice as much.
ROUNDING = 0.1


def start(device, folder, tmp_path, **fields):
    return Engine(engine_spec(replicas=[[device]], **fields), folder, tmp_path / "engine.log")


def client_of(engine, session, device):
    engine.ready()
    assert any(f" on {'cuda' if device.is_gpu else 'cpu'}" in line for line in engine.lines() if "Loaded" in line)
    return EngineClient(session, engine.url, NAME)


async def sample(client):
    return await client.complete(PROMPT, SAMPLING, timeout=TIMEOUT, ignore_eos=True, decoding=Decoding(top_logprobs=1))


def error_of(candidates, reference):
    """Each is judged on its own tokens, because rounding may change which token is drawn."""
    expected = [reference.logprobs(PROMPT, list(one.token_ids)) for one in candidates]
    return np.abs(np.subtract([one.token_logprobs for one in candidates], expected)).mean()


async def test_more_adapters_than_slots_answer_at_once_and_each_as_with_peft(device, session, tmp_path):
    base = tiny_llama(tmp_path / "base", **SMALL)
    with start(device, base, tmp_path, adapter_rank=32) as engine:
        folders = {
            f"lora-{seed}": save_adapter(base, tmp_path / f"lora-{seed}", seed=seed, strength=0.1, r=4 + 2 * seed)
            for seed in range(ADAPTER_SLOTS + 1)
        }
        references = {NAME: Reference(base)} | {name: Reference(base, adapter=path) for name, path in folders.items()}
        client = client_of(engine, session, device)
        for name, folder in folders.items():
            await client.load_adapter(name, str(folder), timeout=TIMEOUT)
        replies = await asyncio.gather(*(sample(client.serving(name)) for name in references))
    for name, candidates in zip(references, replies, strict=True):
        errors = {other: error_of(candidates, reference) for other, reference in references.items()}
        assert errors.pop(name) < ROUNDING < min(errors.values()) / 2, name


@pytest.mark.parametrize("name", ["fp8", "w4a16"])
async def test_a_quantized_artifact_answers_as_in_transformers(children, device, session, tmp_path, name):
    artifact = tmp_path / "artifact"
    await build(children, await examine(children, tiny_llama(tmp_path / "base", **SMALL)), artifact, variants(name)[0])
    with start(device, artifact, tmp_path) as engine:
        reference = Reference(artifact)
        # The engine quantizes no activations.
        for module in reference.model.modules():
            module.quantization_enabled = False
        assert error_of(await sample(client_of(engine, session, device)), reference) < ROUNDING


async def test_a_model_with_recurrent_layers_answers_as_in_transformers(device, session, tmp_path):
    folder = tiny_model(tmp_path / "hybrid", "Qwen3_5ForCausalLM", **SMALL | DELTA_NET)
    with start(device, folder, tmp_path) as engine:
        assert error_of(await sample(client_of(engine, session, device)), Reference(folder)) < ROUNDING


async def test_a_scorer_scores_as_in_transformers(device, session, tmp_path):
    folder = tiny_model(tmp_path / "scorer", "LlamaForSequenceClassification", **SMALL, num_labels=8)
    with start(device, folder, tmp_path, kind="scorer") as engine:
        expected = Reference(folder, transformers.AutoModelForSequenceClassification).logits(PROMPT)
        scores = await client_of(engine, session, device).classify(PROMPT, timeout=TIMEOUT)
    assert np.abs(scores - expected.numpy()).mean() < ROUNDING
