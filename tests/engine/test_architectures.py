"""Each kind of architecture gets the decoder that suits it, and with it the logits of transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from modelyard_engine.api import ClassifyRequest
from modelyard_engine.decoding import decoders
from modelyard_engine.decoding.decoders import CacheDecoder, Feed, PlainDecoder, Size
from modelyard_engine.decoding.shared_attention import SharedDecoder
from modelyard_engine.generation.prompt_logprobs import read_logprobs
from modelyard_engine.startup import load_decoder, start_scorer
from tests.engine.checkpoints import EXPERTS, GEMMA3, LLAVA, PROMPT, SMALL, Reference
from tests.support.models import tiny_model

pytestmark = pytest.mark.slow
WINDOW = {"sliding_window": 8}
GPT2 = {"vocab_size": 512, "n_embd": 64, "n_layer": 2, "n_head": 2, "initializer_range": 0.15}
LONG_ROPE = {
    "original_max_position_embeddings": 32,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16},
}
CAPPED = {"head_dim": 32, "final_logit_softcapping": 2.0}
HYBRID = {"layer_types": ["conv", "full_attention"]}
RECURRENT = {"block_types": ["recurrent", "attention"], "logits_soft_cap": 0.5}
CASES = {
    "tied head": ("LlamaForCausalLM", SMALL | {"tie_word_embeddings": True}, SharedDecoder),
    "sliding window": ("MistralForCausalLM", SMALL | WINDOW, SharedDecoder),
    "experts": ("MixtralForCausalLM", SMALL | EXPERTS, SharedDecoder),
    "conv1d, learned positions": ("GPT2LMHeadModel", GPT2, SharedDecoder),
    "multimodal, some layers sliding": ("Gemma3ForConditionalGeneration", GEMMA3, SharedDecoder),
    "multimodal only": ("LlavaForConditionalGeneration", LLAVA, SharedDecoder),
    "capped attention": ("Gemma2ForCausalLM", SMALL | WINDOW | CAPPED, CacheDecoder),
    "attention sinks": ("GptOssForCausalLM", SMALL | EXPERTS | WINDOW | {"head_dim": 32}, CacheDecoder),
    "window only in the mask": ("PhimoeForCausalLM", SMALL | EXPERTS | WINDOW, CacheDecoder),
    "positions by length": ("Phi3ForCausalLM", SMALL | LONG_ROPE, CacheDecoder),
    "alibi": ("BloomForCausalLM", {"vocab_size": 512, "initializer_range": 0.15}, CacheDecoder),
    "hybrid": ("Lfm2ForCausalLM", SMALL | HYBRID, CacheDecoder),
    "reads its own weights": ("MambaForCausalLM", SMALL, CacheDecoder),
    "recurrent, capped logits": ("RecurrentGemmaForCausalLM", SMALL | RECURRENT, PlainDecoder),
    "no cache": ("OpenAIGPTLMHeadModel", GPT2, PlainDecoder),
}


@pytest.mark.parametrize(("architecture", "config", "kind"), CASES.values(), ids=CASES)
@torch.no_grad()
def test_two_requests_at_once_get_the_logits_of_transformers(tmp_path, monkeypatch, architecture, config, kind):
    tiny_model(tmp_path, architecture, **config)
    reference = Reference(tmp_path, getattr(transformers, architecture))
    _, decoder = load_decoder(tmp_path, torch.device("cpu"), 100)
    assert type(decoder) is kind

    def check(rows, texts):
        expected = torch.stack([reference.logits(text)[-1] for text in texts])
        torch.testing.assert_close(rows, expected, atol=2e-3 * float(expected.std()), rtol=0)

    # Several chunks, and a last one of a single token.
    monkeypatch.setattr(decoders, "PREFILL_CHUNK", 20)
    monkeypatch.setattr(decoders, "READ_CHUNK", 20)
    long = (PROMPT * 4)[:41]
    read, following = read_logprobs(decoder, long, 0)
    expected = zip(long[1:], reference.logprobs(long[:1], long[1:]), strict=True)
    assert read == [pytest.approx({token: logprob}, abs=1e-2) for token, logprob in expected]
    check(torch.cat([following, decoder.prefill(long, Size(len(long), 1, 1))[1]]), [long, long])
    if kind is not SharedDecoder:
        assert [len(part) for part in decoder.read(long)] == [20, 20, 1]

    prompts = [PROMPT, PROMPT[:3]]
    states, rows = zip(*(decoder.prefill(prompt, Size(len(prompt), 3, 6)) for prompt in prompts), strict=True)
    check(torch.cat(rows), prompts)
    texts = [[list(prompt) for _ in range(3)] for prompt in prompts]
    for step, live in enumerate([[0, 1, 2], [0, 1, 2], [0, 2], [2]]):
        tokens = [100 + 10 * step + candidate for candidate in live]
        steps = decoder.step([Feed(state, live, tokens) for state in states])
        for rows, candidates in zip(steps, texts, strict=True):
            for candidate, token in zip(live, tokens, strict=True):
                candidates[candidate].append(token)
            check(rows, [candidates[candidate] for candidate in live])


def test_a_short_request_is_charged_for_the_recurrent_state_of_each_candidate(tmp_path):
    tiny_model(tmp_path, "MambaForCausalLM", **SMALL)
    _, decoder = load_decoder(tmp_path, torch.device("cpu"), 100)
    layers, width, states = 2, 2 * 128, 16
    assert decoder.footprint(Size(1, 8, 1)) > 8 * layers * width * states * 4


@pytest.mark.parametrize(
    ("problem", "activation"),
    [(None, lambda raw: raw.softmax(-1)), ("multi_label_classification", torch.sigmoid), ("regression", torch.clone)],
)
async def test_an_encoder_scores_with_the_activation_that_it_was_trained_for(tmp_path, problem, activation):
    tiny_model(tmp_path, "BertForSequenceClassification", **SMALL, num_labels=3, problem_type=problem)
    raw = Reference(tmp_path, transformers.AutoModelForSequenceClassification).logits(PROMPT)
    with ThreadPoolExecutor(1) as thread:
        [scores] = (await start_scorer(thread, tmp_path, 100).classify(ClassifyRequest(input=PROMPT)))["data"]
    assert scores["probs"] == pytest.approx(activation(raw).tolist(), abs=1e-4)
    assert scores["label"] == f"LABEL_{raw.argmax()}"
