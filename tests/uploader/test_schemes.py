"""What is stored is, byte for byte, what llmcompressor's own `model_free_ptq` makes."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from modelyard_uploader.building.pieces import is_finite
from modelyard_uploader.building.quantize import fast_fp8
from modelyard_uploader.inspection.pickles import DTYPES
from modelyard_uploader.planning.schemes import Scheme
from tests.support.models import TINY, load_weights, save_weights, tiny_llama, tiny_model

PRESETS = {"fp8": "FP8_DYNAMIC", "fp8_block": "FP8_BLOCK", "w8a8": "W8A8", "w4a16": "W4A16"}
LEFT_ALONE = ["lm_head", "model.embed_tokens", r"re:.*\.gate$", r"re:.*\.shared_expert_gate$"]
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def by_llmcompressor(folder, mode):
    from llmcompressor import model_free_ptq

    model_free_ptq(folder, folder.parent / "reference", PRESETS[mode], ignore=LEFT_ALONE, max_workers=1, device="cpu")
    return folder.parent / "reference"


def assert_same_bytes(ours, theirs):
    ours, theirs = load_weights(ours), load_weights(theirs)
    assert ours.keys() == theirs.keys()
    assert any(name.endswith("weight_scale") for name in ours)
    for name, value in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (value.dtype, value.shape), name
        assert torch.equal(ours[name].view(torch.uint8), value.view(torch.uint8)), name


def roughen(folder):
    """Rows of zeros, of negative zeros and of values too small to scale, outliers, and a row of every magnitude."""
    weights = load_weights(folder)
    for name, value in weights.items():
        if "_proj.weight" in name:
            limits = torch.finfo(value.dtype)
            value[0], value[1], value[2], value[3] = 0.0, -0.0, limits.tiny, limits.tiny * limits.eps
            value[4, 5], value[5, 6], value[6, ::2] = 3e4, -limits.max, -0.0
            value[7] = torch.logspace(-12, 4, value.shape[1])
    save_weights(folder, weights, 2)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
async def test_the_fast_fp8_path_gives_llmcompressors_bytes(uploader, tmp_path, dtype):
    folder = roughen(tiny_llama(tmp_path / "rough", dtype=dtype))
    assert_same_bytes(await uploader.artifact(folder), by_llmcompressor(folder, "fp8"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_fast_fp8_path_skips_the_clamp_for_no_value_that_needs_it(dtype):
    every = torch.arange(2**15, dtype=torch.int16).view(dtype)
    for largest in every[every.isfinite()].split(64):
        rows = torch.stack([-largest, largest / 3], dim=1)
        scales = rows.abs().amax(dim=1, keepdim=True) / 448
        scales[scales == 0] = torch.finfo(dtype).eps
        values = (rows / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        for made, expected in zip(fast_fp8(rows), (values, scales), strict=True):
            assert torch.equal(made.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True], ids=["an expert a tensor", "fused experts"])
async def test_experts_are_quantized_as_llmcompressor_does_and_routers_are_not(uploader, tmp_path, fused):
    folder = tiny_model(tmp_path / "moe", "Qwen2MoeForCausalLM", shared_expert_intermediate_size=128, **TINY, **EXPERTS)
    if fused:
        save_weights(folder, AutoModelForCausalLM.from_pretrained(folder).state_dict())
        assert load_weights(folder)["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    artifact = await uploader.artifact(folder)
    assert_same_bytes(artifact, by_llmcompressor(folder, "fp8"))
    stored = load_weights(artifact)
    assert stored["model.layers.1.mlp.experts.2.gate_proj.weight"].dtype == torch.float8_e4m3fn
    assert stored["model.layers.1.mlp.gate.weight"].dtype == torch.bfloat16
    ignored = json.loads((artifact / "config.json").read_text())["quantization_config"]["ignore"]
    assert {"lm_head", "model.layers.1.mlp.gate", "model.layers.1.mlp.shared_expert_gate"} <= set(ignored)


@pytest.mark.slow
@pytest.mark.parametrize("mode", PRESETS)
async def test_each_scheme_is_llmcompressors_also_in_pieces_and_loads_in_transformers(driver, tmp_path, mode):
    # Wide enough for a matrix to be read in several pieces, the last one short.
    folder = tiny_llama(tmp_path / "wide", dtype="float32", intermediate_size=8320, num_hidden_layers=1)
    async with driver.running(fast_fp8=False):
        artifact = await driver.artifact(folder, quantization_mode=mode)
    assert_same_bytes(artifact, by_llmcompressor(folder, mode))
    ids = torch.arange(5, 37).unsqueeze(0)
    before, after = (AutoModelForCausalLM.from_pretrained(model)(ids).logits.flatten() for model in (folder, artifact))
    assert torch.cosine_similarity(before, after.float(), dim=0) > (0.9 if mode == "w4a16" else 0.99)


@pytest.mark.parametrize("mode", PRESETS)
def test_each_scheme_is_described_as_llmcompressors_preset_is(mode):
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    ours = QuantizationConfig.model_validate(Scheme(mode, 128).config([])).config_groups["group_0"]
    preset = preset_name_to_scheme(PRESETS[mode], ["Linear"])
    assert ours.model_dump(exclude={"format"}) == preset.model_dump(exclude={"format"})


@pytest.mark.slow
async def test_w4a16_takes_a_smaller_group_where_the_width_needs_it(uploader, tmp_path):
    artifact = await uploader.artifact(tiny_llama(tmp_path / "m", intermediate_size=192), quantization_mode="w4a16")
    assert load_weights(artifact)["model.layers.0.mlp.down_proj.weight_scale"].shape == (128, 3)
    groups = json.loads((artifact / "config.json").read_text())["quantization_config"]["config_groups"]
    assert groups["group_0"]["weights"]["group_size"] == 64


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32", "F64", "F8_E4M3", "F8_E5M2"])
def test_the_finiteness_check_agrees_with_torch_on_every_sign_and_exponent(dtype):
    width = DTYPES[dtype].itemsize
    tops = torch.arange(0, 2**16, 256 if width == 1 else 16, dtype=torch.int32).view(torch.uint8).view(-1, 4)[:, :2]
    values = torch.cat([torch.zeros(len(tops), 6, dtype=torch.uint8), tops], dim=1)[:, -width:].contiguous()
    expected = values.view(DTYPES[dtype]).double().isfinite().flatten().tolist()
    assert [is_finite(value, dtype) for value in values] == expected
