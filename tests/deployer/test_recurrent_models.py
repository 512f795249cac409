"""The cache and the batch of models with recurrent layers, and the batch of pods."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.domain.engines.blocks import blocks_of
from modelyard.domain.engines.engine import Setup
from modelyard.domain.engines.sizing import GIB, MIB, Device, Hardware, need_of
from modelyard.domain.submissions.model_size import ModelSize, RecurrentState
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import SubmissionError
from modelyard.runtimes.commands import engine_command
from modelyard.runtimes.spec import EngineSpec
from tests.support import samples


def size_of(gib, kv_bytes, kv_heads, layers, bytes_per_layer, attention_layers):
    state = RecurrentState(layers=layers, bytes_per_layer=bytes_per_layer, attention_layers=attention_layers)
    sizes = {"kv_bytes_per_token": kv_bytes, "attention_heads": 16, "kv_heads": kv_heads, "recurrent_state": state}
    return ModelSize(parameters=gib * GIB // 2, weight_bytes=gib * GIB, **sizes)


QWEN_9B = size_of(17, 32_768, 4, 24, 2_146_304, 8)
QWEN_NEXT = size_of(76, 24_576, 2, 36, 1_097_728, 12)
UNEVEN_GROUPS = size_of(17, 16_384, 8, 27, 5_316_608, 4)
BOTH_IN_EACH_LAYER = size_of(14, 131_072, 8, 32, 533_504, 32)
NO_ATTENTION = size_of(14, 0, 1, 64, 2_158_592, 0)


def gpus(gib, count=1):
    devices = [Device(id=f"GPU-{n}", name="Card", memory=int(gib * GIB), total_memory=80 * GIB) for n in range(count)]
    return Hardware(engine="vllm", devices=devices)


def numbers(arguments, *flags):
    return tuple(int(arguments[arguments.index(flag) + 1]) for flag in flags)


def started(size, hardware, **params):
    """The cache, the sequences, the context and the devices that vLLM is given on one machine."""
    uploaded = samples.uploaded(size=size, generation_params=GenerationParams(**params), context_limit=2**18)
    setup = Setup.with_room(samples.submitted(), uploaded, hardware)
    fit = setup.fit(hardware)
    spec = EngineSpec.of("a", setup, fit, [hardware.devices[: fit.need.devices]])
    flags = ("--kv-cache-memory-bytes", "--max-num-seqs", "--max-model-len", "--tensor-parallel-size")
    return numbers(engine_command(spec, 0, "/model", "127.0.0.1", 1, None).arguments, *flags)


def test_the_blocks_of_a_9b_qwen_are_those_that_vllm_makes():
    blocks = blocks_of(QWEN_9B, 1)
    assert blocks == (16.5 * MIB, 528, 3, 1)
    without_state = QWEN_9B.model_copy(update={"recurrent_state": None})
    assert need_of(without_state, GenerationParams(), gpus(73)).kv_cache // blocks.size == 46
    assert started(QWEN_9B, gpus(73))[:2] == (1048 * blocks.size, 128)


def test_a_card_with_little_room_runs_fewer_sequences_and_one_without_room_for_a_chat_refuses():
    fixed = 1.05 * 17 + 2
    assert started(QWEN_9B, gpus(fixed + 4))[1] == 35
    with pytest.raises(SubmissionError, match="The model needs") as refusal:
        started(QWEN_9B, gpus(fixed + 1))
    assert refusal.value.code == "model_too_big"


@given(
    size=st.sampled_from([QWEN_9B, QWEN_NEXT, UNEVEN_GROUPS, BOTH_IN_EACH_LAYER, NO_ATTENTION]),
    gib=st.floats(20, 73),
    best_of=st.integers(1, 16),
    max_input_tokens=st.integers(16, 32_768),
    max_output_tokens=st.integers(1, 2048),
)
def test_whatever_is_placed_passes_both_of_vllms_checks_at_its_start(size, gib, **params):
    cache, sequences, context, devices = started(size, gpus(gib, 8), **params)
    blocks = blocks_of(size, devices)
    count = cache // blocks.size
    assert params["best_of"] <= sequences <= count // 2
    # The null block, two states and a checkpoint for each group, and the keys and values of the longest request.
    assert 1 + 3 * blocks.state_groups + blocks.attention_groups * math.ceil(context / blocks.tokens) <= count


@pytest.mark.parametrize(
    ("size", "node", "batch"),
    [
        (samples.weighing(8), "L4", (256, 2048)),
        (samples.weighing(8), "H100", (1024, 8192)),
        (samples.weighing(66), "H100", (256, 2048)),
        (QWEN_9B, "L4", (19, 2048)),
        (QWEN_9B, "H100", (423, 8192)),
    ],
)
def test_a_pods_batch_is_no_larger_than_its_gpu_has_room_for(size, node, batch):
    pod = samples.manifest_of(model={"size": size}, asked={"hardware": node})["Deployment"]["spec"]["template"]
    command = pod["spec"]["containers"][0]["command"]
    assert numbers(command, "--max-num-seqs", "--max-num-batched-tokens") == batch
