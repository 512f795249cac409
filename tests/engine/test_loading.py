import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers

from modelyard_engine.decoding.shared_attention import SharedDecoder
from modelyard_engine.model.devices import choose_dtype
from modelyard_engine.model.loading import end_tokens, load_model, load_tokenizer
from modelyard_engine.model.packing import PackedLinear, can_pack
from modelyard_engine.model.weights import CheckpointError
from modelyard_engine.startup import load_decoder, start_generator
from tests.engine.checkpoints import EXPERTS, GEMMA3, SMALL, VISION, Reference, quantize
from tests.support.models import edit_json, load_weights, save_weights, tiny_llama, tiny_model

CPU = torch.device("cpu")
QUERY = "model.layers.0.self_attn.q_proj.weight"
# The relative error of a matrix that each scheme leaves: rounding gives at least the first, a bug more than the second.
ERRORS = {"FP8_DYNAMIC": (0.02, 0.04), "FP8_BLOCK": (0.02, 0.04), "W8A8": (0.004, 0.02), "W4A16": (0.08, 0.14)}
LLAMA = ("LlamaForCausalLM", SMALL | {"num_key_value_heads": 4})
QWEN_TEXT = SMALL | {"head_dim": 32, "layer_types": ["full_attention"] * 2}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 128}
QUANTIZED = {
    **{scheme: (*LLAMA, scheme) for scheme in ERRORS},
    "tied head": (LLAMA[0], SMALL | {"tie_word_embeddings": True}, "FP8_DYNAMIC"),
    "experts": ("MixtralForCausalLM", SMALL | EXPERTS, "FP8_DYNAMIC"),
    "packed experts": ("Qwen3MoeForCausalLM", SMALL | EXPERTS | {"moe_intermediate_size": 128}, "W4A16"),
    "multimodal": ("Gemma3ForConditionalGeneration", GEMMA3, "FP8_DYNAMIC"),
    "text part": ("Qwen3_5ForConditionalGeneration", {"text_config": QWEN_TEXT, "vision_config": QWEN_VISION}, "W8A8"),
}


@pytest.fixture
def folder(tmp_path, words):
    return shutil.copytree(words, tmp_path / "model")


@pytest.fixture(scope="module")
def fp8_source(tmp_path_factory, words):
    return quantize(words, tmp_path_factory.mktemp("fp8"), "FP8_DYNAMIC")


@pytest.fixture
def fp8(tmp_path, fp8_source):
    return shutil.copytree(fp8_source, tmp_path / "fp8")


def load(folder):
    return load_model(folder, CPU, scorer=False)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "config", "scheme"), QUANTIZED.values(), ids=QUANTIZED)
def test_llmcompressors_weights_come_back_as_the_originals_but_for_rounding(tmp_path, architecture, config, scheme):
    source = tiny_model(tmp_path / "source", architecture, shards=3, **config)
    loaded = load(quantize(source, tmp_path / "quantized", scheme)).state_dict()
    originals = Reference(source).model.state_dict()
    assert loaded.keys() == originals.keys()
    least, most = ERRORS[scheme]
    for name, original in originals.items():
        if "_proj" in name and "vis" not in name and "projector" not in name:
            assert least < (loaded[name] - original).norm() / original.norm() < most, name
        else:
            assert torch.equal(loaded[name].float(), original), name


def test_a_quantized_model_keeps_the_fast_decoder(fp8):
    assert type(load_decoder(fp8, CPU, 100)[1]) is SharedDecoder


def test_a_cpu_without_bfloat16_gets_the_same_weights_in_float32(fp8, monkeypatch):
    usual = load(fp8).state_dict()[QUERY]
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    model, decoder = load_decoder(fp8, CPU, 100)
    assert (model.dtype, type(decoder)) == (torch.float32, SharedDecoder)
    assert torch.equal(load(fp8).state_dict()[QUERY], usual.float())


def test_a_scale_may_lie_in_another_shard_than_its_weight(fp8):
    whole = {name: tensor.clone() for name, tensor in load(fp8).state_dict().items()}
    tensors = load_weights(fp8)
    save_weights(fp8, tensors, shards=len(tensors))
    assert torch.equal(load(fp8).state_dict()[QUERY], whole[QUERY])


@pytest.mark.parametrize("name", [QUERY, "lm_head.weight", f"{QUERY}_scale"])
def test_a_missing_tensor_is_an_error_that_names_it(fp8, name):
    save_weights(fp8, {key: tensor for key, tensor in load_weights(fp8).items() if key != name})
    with pytest.raises(CheckpointError, match=f"lacks.*{name}"):
        load(fp8)


def test_a_chat_model_is_not_given_a_random_head_to_score_with(folder):
    with pytest.raises(CheckpointError, match=r"lacks.*score\.weight"):
        load_model(folder, CPU, scorer=True)


def test_a_tensor_of_the_wrong_shape_is_an_error(folder):
    save_weights(folder, load_weights(folder) | {QUERY: torch.zeros(3, 3)})
    with pytest.raises(CheckpointError, match=rf"{QUERY} has the shape \[3, 3\]"):
        load(folder)


def test_weights_that_give_nan_are_found_at_the_start(folder):
    save_weights(folder, load_weights(folder) | {"model.norm.weight": torch.full((128,), torch.nan)})
    with pytest.raises(CheckpointError, match="not finite"):
        load_decoder(folder, CPU, 100)


def test_a_cut_off_file_is_named(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is not a valid"):
        load(folder)


def test_an_index_cannot_point_outside_the_folder(tmp_path, folder):
    shutil.move(folder / "model.safetensors", tmp_path)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {QUERY: "../model.safetensors"}}))
    with pytest.raises(CheckpointError, match="lacks the file"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"quant_method": "gptq"}, "gptq"), ({"transform_config": {"config_groups": {}}}, "transform")],
)
def test_a_quantization_that_cannot_be_undone_is_refused(fp8, change, cause):
    quantization = json.loads((fp8 / "config.json").read_text())["quantization_config"]
    edit_json(fp8 / "config.json", quantization_config=quantization | change)
    with pytest.raises(CheckpointError, match=cause):
        load(fp8)


def test_no_code_that_a_repo_holds_or_names_is_used(tmp_path, folder):
    mark = tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model", "AutoTokenizer": ["own.Words", None]}
    edit_json(folder / "config.json", auto_map=classes, attn_implementation="owner/kernel")
    edit_json(folder / "tokenizer_config.json", auto_map=classes)
    model = load(folder)
    assert (type(model), model.config._attn_implementation) == (transformers.LlamaForCausalLM, "sdpa")
    assert load_tokenizer(folder).encode(" w17") == [17]
    edit_json(folder / "config.json", model_type="own")
    with pytest.raises(ValueError, match="custom code"):
        load(folder)
    assert not mark.exists()


def test_a_missing_vocabulary_is_an_error(tmp_path):
    tiny_model(tmp_path, "Qwen2ForCausalLM", **SMALL)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(CheckpointError, match="vocabulary"):
        load_tokenizer(tmp_path)


def test_without_a_generation_config_the_end_tokens_are_the_configs_and_the_tokenizers(tmp_path):
    tiny_llama(tmp_path, eos_token_id=[7, 8])
    (tmp_path / "generation_config.json").unlink()
    assert end_tokens(tmp_path, load(tmp_path), load_tokenizer(tmp_path)) == {2, 7, 8}


def test_a_context_past_the_learned_positions_is_an_error(tmp_path):
    tiny_model(tmp_path, "GPT2LMHeadModel", vocab_size=512, n_embd=32, n_layer=1, n_head=2, n_positions=64)
    with pytest.raises(CheckpointError, match="only 64 positions"):
        start_generator(None, tmp_path, 65, 2**20, 8, 32)


@pytest.mark.parametrize(
    ("model_type", "has_bfloat16", "expected"),
    [
        ("llama", True, torch.float16),
        ("llama", False, torch.float16),
        *((name, True, torch.bfloat16) for name in ("gemma2", "gemma3", "gemma3_text", "glm4")),
        *((name, False, torch.float32) for name in ("gemma2", "gemma3", "gemma3_text", "glm4")),
    ],
)
def test_a_model_that_overflows_in_float16_never_runs_in_it(monkeypatch, model_type, has_bfloat16, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    assert choose_dtype(torch.device("cuda"), model_type, torch.float16, quantized=False) == expected


@pytest.mark.parametrize(
    ("stored", "scale", "is_halved"),
    [(torch.bfloat16, 1, True), (torch.float32, 1, False), (torch.bfloat16, 1e6, False)],
)
def test_weights_are_kept_in_16_bits_only_if_that_changes_nothing(stored, scale, is_halved):
    if not can_pack(SimpleNamespace(device=CPU)):
        pytest.skip("only x86 packs weights")
    weight, bias, rows = (torch.randn(48, 32) * scale).to(stored).float(), torch.randn(48), torch.randn(1, 5, 32)
    packed = PackedLinear(weight, bias)
    assert packed.is_halved == is_halved
    torch.testing.assert_close(packed(rows), rows @ weight.T + bias, rtol=1e-4, atol=1e-4 * scale)
