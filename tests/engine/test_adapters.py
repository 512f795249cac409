"""The built-in engine computes what PEFT does with every decoder, and refuses the adapters for which it would not."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load, save_file

from modelyard.domain.engines.sizing import ADAPTER_SLOTS
from modelyard_engine.adapters import config
from modelyard_engine.adapters.config import AdapterError
from modelyard_engine.adapters.slots import Slots
from modelyard_engine.decoding.decoders import CacheDecoder, Feed, PlainDecoder, Size
from modelyard_engine.decoding.shared_attention import SharedDecoder
from modelyard_engine.generation.prompt_logprobs import read_logprobs
from modelyard_engine.startup import load_decoder
from tests.engine.checkpoints import GEMMA3, PROMPT, SMALL, Reference, quantize
from tests.engine.test_architectures import GPT2
from tests.support.adapters import save_adapter
from tests.support.models import edit_json, tiny_model

MAX_RANK = 16
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"
PATTERNS = {"rank_pattern": {"(q_proj|c_attn)": 2, r"1\.mlp\..*": 16}, "alpha_pattern": {"o_proj|c_proj": 3}}
CASES = {
    "shared": ("LlamaForCausalLM", SMALL, SharedDecoder),
    "conv1d": ("GPT2LMHeadModel", GPT2, SharedDecoder),
    "multimodal": ("Gemma3ForConditionalGeneration", GEMMA3, SharedDecoder),
    "cache": ("Gemma2ForCausalLM", SMALL | {"head_dim": 32}, CacheDecoder),
    "no cache": ("OpenAIGPTLMHeadModel", GPT2, PlainDecoder),
}


def start(folder):
    model, decoder = load_decoder(folder, torch.device("cpu"), 100)
    return decoder, Slots(model, decoder, ADAPTER_SLOTS, MAX_RANK)


@pytest.fixture(scope="module")
def slots(words):
    return start(words)[1]


@pytest.fixture(scope="module")
def plain(tmp_path_factory, words):
    return save_adapter(words, tmp_path_factory.mktemp("plain"))


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:You have passed exclude_modules")
@pytest.mark.parametrize(("architecture", "settings", "kind"), CASES.values(), ids=CASES)
@torch.no_grad()
def test_each_request_of_a_step_gets_the_logits_of_peft_with_its_own_adapter(tmp_path, architecture, settings, kind):
    base = tiny_model(tmp_path / "base", architecture, **settings)
    decoder, slots = start(base)
    assert type(decoder) is kind
    kinds = [{}, PATTERNS | {"use_rslora": True}, {"target_modules": r".*\.1\.mlp\.(down_proj|c_fc)", "r": 1}]
    kinds = [one | {"exclude_modules": ".*vision_tower.*"} for one in kinds]
    folders = [save_adapter(base, tmp_path / str(seed), seed=seed, **one) for seed, one in enumerate(kinds)]
    references = [Reference(base, getattr(transformers, architecture), adapter) for adapter in [None, *folders]]
    adapters, states = [None, *map(slots.open, folders)], []
    for adapter, reference in zip(adapters, references, strict=True):
        slots.bring(adapter, adapters)
        with slots.applying([adapter]):
            read = [row[token] for row in read_logprobs(decoder, PROMPT, 0)[0] for token in row]
            states.append(decoder.prefill(PROMPT, Size(len(PROMPT), 2, 8))[0])
        assert read == pytest.approx(reference.logprobs(PROMPT[:1], PROMPT[1:]), abs=2e-3)

    texts = [[list(PROMPT), list(PROMPT)] for _ in adapters]
    # The number of live candidates by request: equal with and without the base, a slot left out, unequal, and one.
    for counts in ({0: 2, 3: 2, 1: 2, 2: 2}, {2: 2, 3: 2}, {3: 2, 1: 2}, {2: 2, 0: 1, 1: 1}, {0: 1, 2: 1}, {3: 1}):
        feeds = [Feed(states[one], list(range(count)), [100 + one, 200 + one][:count]) for one, count in counts.items()]
        steps = slots.step(decoder, feeds, [adapters[one] for one in counts])
        for one, feed, rows in zip(counts, feeds, steps, strict=True):
            for text, token, row in zip(texts[one], feed.tokens, rows, strict=False):
                text.append(token)
                expected = references[one].logits(text)[-1]
                torch.testing.assert_close(row, expected, atol=2e-3 * float(expected.std()), rtol=0)


@pytest.mark.parametrize("tokens", [[7], [7, 8]], ids=["even", "padded"])
@torch.no_grad()
def test_an_adapter_that_overflows_spoils_only_its_own_rows(words, plain, tmp_path, tokens):
    decoder, slots = start(words)
    wild, sound = slots.open(save_adapter(words, tmp_path, strength=1e37)), slots.open(plain)
    for adapter in (wild, sound):
        slots.bring(adapter, [])

    def step(first):
        states = [decoder.prefill(PROMPT, Size(len(PROMPT), 2, 2))[0] for _ in range(3)]
        feeds = [Feed(state, list(range(len(new))), new) for state, new in zip(states, ([7], tokens, [7]), strict=True)]
        return slots.step(decoder, feeds, [first, sound, None])

    spoilt, *others = step(wild)
    assert not spoilt.isfinite().any()
    torch.testing.assert_close(others, step(None)[1:], atol=1e-4, rtol=0)


@torch.no_grad()
def test_an_adapter_on_a_quantized_base_stays_close_to_peft_on_its_source(words, plain, reference, tmp_path):
    decoder, slots = start(quantize(words, tmp_path, "FP8_DYNAMIC"))
    slots.bring(adapter := slots.open(plain), [])
    with slots.applying([adapter]):
        logits = torch.cat(list(decoder.read(PROMPT))).float()
    with_adapter, without = Reference(words, adapter=plain).logits(PROMPT), reference.logits(PROMPT)
    assert (logits - with_adapter).norm() < 0.5 * (logits - without).norm()


@torch.no_grad()
def test_the_slots_hold_what_is_reserved_for_them_however_many_adapters_are_used(slots, plain):
    for _ in range(ADAPTER_SLOTS + 3):
        slots.bring(slots.open(plain), [])
    tensors = load((plain / "adapter_model.safetensors").read_bytes())
    assert slots.nbytes == ADAPTER_SLOTS * sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"modules_to_save": ["norm"]}, "sets modules_to_save"),
        ({"lora_bias": True}, "sets lora_bias"),
        ({"init_lora_weights": "pissa"}, "altered base"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.* is not the lora_A"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens.* is not the lora_A"),
        ({"rank_pattern": {"v_proj": MAX_RANK + 1}}, "rank 17 is greater than --max-lora-rank 16"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_an_adapter_that_is_more_than_plain_lora_is_refused(slots, words, tmp_path, settings, cause):
    with pytest.raises(AdapterError, match=cause):
        slots.open(save_adapter(words, tmp_path, **settings))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"lora_alpha": 1e300}, "overflows"),
        ({"r": 8}, "has rank 4, but adapter_config.json gives it 8"),
        ({"alpha_pattern": {"(": 1}}, "is invalid"),
        ({"alpha_pattern": {r"(.|.|..)+(?<!j)\1\d": 1}}, "too long to match"),
    ],
    ids=["type", "alpha", "huge alpha", "rank", "bad pattern", "slow pattern"],
)
def test_a_config_that_does_not_describe_the_tensors_is_refused(slots, folder, monkeypatch, changes, cause):
    if "too long" in cause:
        monkeypatch.setattr(config, "_PATTERN_SECONDS", 0.05)
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(AdapterError, match=cause):
        slots.open(folder)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda tensors: {}, "holds no tensors"),
        (lambda tensors: tensors | {A.replace(".0.", ".9."): tensors[A].clone()}, r"layers\.9.* is not the lora_A"),
        (lambda tensors: tensors | {f"{QUERY}.base_layer.bias": torch.ones(128)}, "bias is not the lora_A"),
        (lambda tensors: {A: tensors[A]}, "only one of"),
        (lambda tensors: tensors | {A: torch.ones(4, 64)}, r"the layer is \[128, 128\]"),
        (lambda tensors: tensors | {A: tensors[A].to(torch.int8)}, "not floating-point"),
        (lambda tensors: tensors | {B: tensors[B] * torch.nan}, "NaN"),
        (lambda tensors: tensors | {A.replace("A.", "A.default."): tensors[A].clone()}, "two names"),
    ],
    ids=["empty", "no such layer", "bias", "half", "shape", "integers", "nan", "twice"],
)
def test_tensors_that_do_not_fit_the_model_are_refused(slots, folder, spoil, cause):
    path = folder / "adapter_model.safetensors"
    save_file(spoil(load(path.read_bytes())), path)
    with pytest.raises(AdapterError, match=cause):
        slots.open(folder)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_file_that_is_cut_short_too_large_or_missing_is_named(slots, folder, name):
    for size in (100, 2**25):
        with (folder / name).open("r+b") as file:
            file.truncate(size)
        with pytest.raises(AdapterError, match=name):
            slots.open(folder)
    (folder / name).unlink()
    with pytest.raises(AdapterError, match=f"holds no {name}"):
        slots.open(folder)
