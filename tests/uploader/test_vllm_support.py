"""Inspection refuses what the pinned release of vLLM refuses, and sizes a model in the dtype that it runs in."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.domain import vllm_release
from modelyard.domain.engines.sizing import GIB, Device, Hardware
from modelyard.domain.submissions.submission import Submission
from modelyard.errors import SubmissionError
from modelyard.settings import Settings
from modelyard_uploader.findings import Matrices, OwnChat
from modelyard_uploader.planning.engine_support import avoids_float16
from modelyard_uploader.planning.plan import make_plan
from modelyard_uploader.planning.schemes import Scheme, recognize
from tests.support.samples import ADAPTER
from tests.uploader.test_planning import LARGE

T4, L4 = 7.5, 8.9
MATRICES = Matrices(example="down_proj.weight", rows=4096, columns=4096, dtype="BF16", split="columns", count=100)
SMALL = LARGE.model_copy(update={"parameters": 2 * 10**9, "weight_bytes": 4 * 10**9, "matrices": [MATRICES]})
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
GEMMA = {"architecture": "Gemma2ForCausalLM"}


def plan(mode="none", capability=L4, memory=80, engine="vllm", adapter=None, stated=None, **changes):
    card = Device(id="GPU-0", name="Card", memory=memory * GIB, total_memory=80 * GIB, compute_capability=capability)
    model = SMALL.model_copy(update=changes | {"quantized": recognize({"quantization_config": stated})})
    asked = Submission(model_repo="a/b", quantization_mode=mode)
    return make_plan(model, OwnChat(), asked, Hardware(engine=engine, devices=[card]), Settings(), adapter)


def four_bits(**weights):
    stated = Scheme("w4a16", 128).config([])
    stated["config_groups"]["group_0"]["weights"] |= weights
    return stated


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"desc_act": True}}}, "desc_act"),
        (GPTQ | {"desc_act": True, "group_size": -1, "dynamic": {".*mlp.*": {"group_size": 64}}}, "desc_act"),
        (GPTQ | {"bits": 3}, "4 symmetric bits or 8 symmetric bits"),
        (GPTQ | {"sym": False}, "4 symmetric bits"),
        ({"quant_method": "gptq", "bits": 4}, "does not state group_size"),
        (AWQ | {"bits": 8}, "4 bits"),
        *((four_bits(actorder=order), "actorder") for order in ("group", "DYNAMIC", True)),
        (four_bits() | {"sparsity_config": {"format": "dense", "targets": ["Linear"]}}, "sparsity_config"),
        *(({"quant_method": name}, name) for name in ("fbgemm_fp8", "fp_quant", "bitsandbytes", "online")),
        ({"quant_method": "mxfp4"}, "Qwen2ForCausalLM with transformers' code"),
    ],
)
def test_a_quantization_that_vllm_refuses_is_refused_with_its_cause(stated, cause):
    with pytest.raises(SubmissionError, match=cause) as refusal:
        plan(stated=stated)
    assert refusal.value.code == "unsupported_quantization"


@pytest.mark.parametrize(
    ("stated", "label"),
    [
        (GPTQ, "gptq"),
        (GPTQ | {"desc_act": True, "group_size": -1}, "gptq"),
        (GPTQ | {"dynamic": {"-:.*mlp.*": {"desc_act": True}, ".*attn.*": {"bits": 8}}}, "gptq"),
        (AWQ, "awq"),
        *((four_bits(actorder=order), "w4a16") for order in ("weight", "static", False, None)),
        (four_bits() | {"sparsity_config": {}}, "w4a16"),
        ({"quant_method": "auto-round"}, "auto-round"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt_fp4"),
    ],
)
def test_one_that_it_loads_is_accepted_even_on_a_t4(stated, label):
    assert plan(stated=stated, capability=T4).quantization == label


@pytest.mark.parametrize("stated", [{"quant_method": "mxfp4"}, {"quant_method": "modelopt", "quant_algo": "FP8"}])
def test_some_methods_need_compute_capability_8(stated):
    with pytest.raises(SubmissionError, match=rf"no {stated['quant_method']} kernel for Card .*7\.5"):
        plan(stated=stated, capability=T4, architecture="GptOssForCausalLM")
    assert plan(stated=stated, capability=8.0, architecture="GptOssForCausalLM").gpus == 1


KEYS = st.sampled_from([*GPTQ, *AWQ, "dynamic", "config_groups", "weights", "actorder", "sparsity_config", "targets"])
JSON = st.recursive(
    st.none() | st.integers(-1, 8) | KEYS, lambda one: st.lists(one) | st.dictionaries(KEYS, one), max_leaves=5
)


@given(st.sampled_from([GPTQ, AWQ, four_bits(), {"quant_method": "modelopt"}]), st.dictionaries(KEYS, JSON, max_size=2))
def test_a_malformed_config_is_judged_without_a_crash(stated, changes):
    assert recognize({"quantization_config": stated | changes}).method


@pytest.mark.parametrize(
    ("architecture", "is_decoder", "has_attention_backend", "runs"),
    [
        *((f"{name}ForCausalLM", True, False, False) for name in ("Jamba", "Mamba", "FalconMamba", "Rwkv", "Whisper")),
        ("JambaForSequenceClassification", True, False, False),
        ("MiniMaxForSequenceClassification", True, True, False),
        ("DistilBertForSequenceClassification", False, True, False),
        *((f"{name}ForCausalLM", True, False, True) for name in ("Mamba2", "NemotronH", "Qwen3Next", "GPTJ")),
        ("Qwen3_5ForSequenceClassification", True, False, True),
        ("HeliumForCausalLM", True, True, True),
        ("ModernBertForSequenceClassification", False, False, True),
    ],
)
def test_an_architecture_is_accepted_if_vllm_runs_it(architecture, is_decoder, has_attention_backend, runs):
    kind = "scorer" if "Classification" in architecture else "chat"
    model = {"architecture": architecture, "is_decoder": is_decoder, "has_attention_backend": has_attention_backend}
    assert plan(engine="builtin", kind=kind, **model).gpus == 1
    if runs:
        assert plan(kind=kind, **model).gpus == 1
    else:
        with pytest.raises(SubmissionError, match=f"vLLM does not run {architecture}"):
            plan(kind=kind, **model)


def test_the_architectures_that_avoid_float16_are_those_of_vllms_model_types():
    from transformers.models.auto import modeling_auto

    for task in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQUENCE_CLASSIFICATION"):
        for model_type, architecture in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            assert avoids_float16(architecture) == (model_type in vllm_release.WITHOUT_FLOAT16), architecture


@pytest.mark.parametrize("engine", ["vllm", "builtin"])
def test_gemma_takes_twice_the_memory_on_a_t4(engine):
    usual, doubled = (plan(engine=engine, capability=capability, **GEMMA) for capability in (L4, T4))
    assert doubled.kv_cache_bytes == 2 * usual.kv_cache_bytes
    more_weights = doubled.reserved_bytes - usual.reserved_bytes - usual.kv_cache_bytes
    assert more_weights == pytest.approx(1.05 * SMALL.weight_bytes)
    assert plan(engine=engine, capability=T4).reserved_bytes == usual.reserved_bytes


def test_in_float32_vllm_has_no_quantization_and_no_adapters():
    automatic = plan("auto", T4, **GEMMA)
    assert (automatic.quantization, plan("auto", L4, **GEMMA).quantization) == ("none", "fp8")
    assert any("float32" in note for note in automatic.notes)
    for asked, code in (
        ({"mode": "w4a16"}, "unsupported_scheme"),
        ({"stated": AWQ}, "unsupported_scheme"),
        ({"adapter": ADAPTER}, "adapter_not_attachable"),
    ):
        with pytest.raises(SubmissionError, match="float32") as refusal:
            plan(capability=T4, **asked, **GEMMA)
        assert refusal.value.code == code
    assert plan("fp8", T4, engine="builtin", adapter=ADAPTER, **GEMMA).quantization == "fp8"


@pytest.mark.parametrize("mode", ["none", "fp8"])
def test_a_float32_checkpoint_needs_no_more_than_its_bfloat16_copy(mode):
    float32 = {"weight_bytes": 4 * SMALL.parameters, "matrices": [MATRICES.model_copy(update={"dtype": "F32"})]}
    wide, narrow = plan(mode, memory=8, **float32), plan(mode, memory=8)
    assert wide.size.weight_bytes > narrow.size.weight_bytes
    assert (wide.reserved_bytes, wide.kv_cache_bytes) == (narrow.reserved_bytes, narrow.kv_cache_bytes)
