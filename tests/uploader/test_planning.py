"""The decisions that need no files."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.domain.engines.sizing import GIB, Device, Hardware
from modelyard.domain.submissions.submission import GenerationParams, Submission
from modelyard.errors import SubmissionError
from modelyard.settings import Settings
from modelyard_uploader.findings import Description, Layers, Matrices, OwnChat, Pair, Tensor
from modelyard_uploader.planning.attachment import lay_out
from modelyard_uploader.planning.lengths import fit_context
from modelyard_uploader.planning.plan import make_plan
from modelyard_uploader.sources.selection import weight_entry

# 29,568 = 231 * 128 divides for one GPU, into groups of 64 for two and of 32 for four.
LARGE = Description(
    architecture="Qwen2ForCausalLM",
    kind="chat",
    is_decoder=True,
    has_attention_backend=True,
    parameters=20 * 10**9,
    context_limit=32768,
    kv_bytes_per_token=2**16,
    attention_heads=64,
    kv_heads=8,
    weight_bytes=40 * 10**9,
    matrices=[Matrices(example="down_proj.weight", rows=8192, columns=29568, dtype="BF16", split="columns", count=80)],
)


def plan(mode, gpus=1, memory=80, capability=9.0, model=LARGE, **settings):
    card = {"name": "Card", "memory": memory * GIB, "total_memory": memory * GIB, "compute_capability": capability}
    hardware = Hardware(engine="vllm", devices=[Device(id=f"GPU-{number}", **card) for number in range(gpus)])
    return make_plan(
        model, OwnChat(), Submission(model_repo="a/b", quantization_mode=mode), hardware, Settings(**settings)
    )


def test_shapes_are_judged_for_each_tensor_parallel_rank():
    assert plan("fp8_block").gpus == 1
    with pytest.raises(SubmissionError, match="14784 columns on each of 2 GPUs"):
        plan("fp8_block", gpus=2, memory=16)
    plans = [plan("w4a16", gpus=4, memory=memory) for memory in (80, 10, 6)]
    assert [(found.gpus, found.scheme.group) for found in plans] == [(1, 128), (2, 64), (4, 32)]


def test_a_scheme_without_a_kernel_is_refused_and_auto_does_without():
    for mode, capability in (("fp8", 7.0), ("w8a8", 10.0)):
        with pytest.raises(SubmissionError, match=f"no {mode} kernel"):
            plan(mode, capability=capability)
    assert plan("auto", capability=7.0).quantization == "none"


def test_the_operator_can_vouch_for_an_architecture():
    model = LARGE.model_copy(update={"architecture": "RwkvForCausalLM", "has_attention_backend": False})
    with pytest.raises(SubmissionError, match="does not run Rwkv"):
        plan("auto", model=model)
    assert plan("auto", model=model, extra_architectures=["RwkvForCausalLM"]).quantization == "fp8"


@pytest.mark.parametrize(
    ("architecture", "module", "rank", "cause"),
    [
        ("LlamaForCausalLM", "model.layers.0.mlp.up_proj", 513, "at most 512"),
        ("LlamaForCausalLM", "lm_head", 4, "lm_head"),
        ("Gemma3ForConditionalGeneration", "model.layers.0.mlp.up_proj", 4, "Gemma3ForConditionalGeneration"),
        ("MixtralForCausalLM", "model.layers.0.mlp.up_proj", 4, "Mixtral"),
    ],
)
def test_an_adapter_that_an_engine_would_refuse_or_ignore_is_not_attached(architecture, module, rank, cause):
    base = Layers(architecture, "chat", {"model.layers.0.mlp.up_proj": (16, 8)})
    pair = Pair(module, Tensor("a", "F32", (rank, 8)), Tensor("b", "F32", (16, rank)), 2)
    with pytest.raises(SubmissionError, match=f"cannot be attached.*{cause}"):
        lay_out(None, [pair], base)


LENGTHS = st.fixed_dictionaries(
    {}, optional={"max_input_tokens": st.integers(1, 1500), "max_output_tokens": st.integers(1, 1500)}
)


@given(LENGTHS, st.integers(2, 2500))
def test_a_context_is_fitted_without_changing_a_choice_or_refused_if_it_cannot_be(chosen, limit):
    params = GenerationParams(**chosen)
    if sum(chosen.values()) + 2 - len(chosen) > limit:
        with pytest.raises(SubmissionError):
            fit_context(params, limit, [])
    else:
        fitted = fit_context(params, limit, [])
        assert fitted.context_length == min(limit, params.context_length)
        assert {name: getattr(fitted, name) for name in chosen} == chosen


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"], ["model.safetensors"]),
        (["model.safetensors.index.json", "pytorch_model.bin"], ["pytorch_model.bin"]),
        (["gptq_model-4bit.safetensors", "optimizer.safetensors"], ["gptq_model-4bit.safetensors"]),
        (["consolidated.safetensors", "training_args.bin"], []),
    ],
)
def test_the_weights_are_chosen_as_a_loader_would(names, chosen):
    assert weight_entry(names) == chosen


@pytest.mark.parametrize("pattern", ["MyOrg/fixed", "{name}", "MyOrg/{name.__class__}"])
def test_a_copy_pattern_has_to_name_a_repo(pattern):
    with pytest.raises(ValueError, match="should be a Hub repo"):
        Settings(quantized_copy_pattern=pattern)
