"""Computes an engine's memory and GPU count. The uploader uses it to refuse models, and the deployer to reserve."""

import math
from collections import Counter
from typing import Literal, NamedTuple

from pydantic import BaseModel

from modelyard.domain import vllm_release
from modelyard.domain.engines.blocks import blocks_of
from modelyard.domain.submissions.events import Adapter
from modelyard.domain.submissions.model_size import ModelSize
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import SubmissionError

EngineName = Literal["vllm", "builtin"]
GIB = 2**30
MIB = 2**20
GPU_SHARE = 0.92

# Chats whose KV cache fits at once at full length. The built-in engine is for trying models out, not for traffic.
_CHATS = {"vllm": 16, "builtin": 4}
# On each device, beside weights and KV cache: the CUDA context, any graphs, and activations.
_OVERHEAD = {"vllm": 2 * GIB, "builtin": GIB}
# The interpreter, torch and activations.
_BUILTIN_CPU_OVERHEAD = 512 * MIB
_MIN_KV_CACHE = 256 * MIB
_LEAST_CAPABILITY = 7.5
_FIRST_WITH_BFLOAT16 = 8.0
_BLACKWELL = 10.0

ADAPTER_SLOTS = 8
"""The different adapters that an engine applies in one step. It keeps any others on disk until they are asked for."""
# The limits that vLLM accepts, from the one that leaves room for the usual ranks.
ADAPTER_RANKS = tuple(rank for rank in vllm_release.ADAPTER_RANKS if rank >= 32)


class Device(BaseModel, frozen=True):
    id: str
    """A GPU's UUID, or `cpu` for main memory (which Apple's GPU shares)."""
    name: str
    memory: int
    """Bytes that engines may reserve."""
    total_memory: int
    compute_capability: float | None = None
    price_per_hour: float | None = None
    driver: str | None = None
    """The version of NVIDIA's driver, such as `580.65.06`."""

    @property
    def is_gpu(self) -> bool:
        return self.id != "cpu"


class Hardware(BaseModel, frozen=True):
    """What the deployer has to offer: one machine's devices, or a cluster's kinds of node."""

    engine: EngineName
    devices: list[Device]
    name: str | None = None
    """On a cluster, the name of this kind of node."""
    nodes: list["Hardware"] = []
    attaches_adapters: bool = False
    """Whether the deployer can bring an adapter's files to an engine."""
    host: str | None = None
    """The name of the one machine. An uploader on it shares its main memory with the engines."""

    @property
    def has_gpus(self) -> bool:
        return any(device.is_gpu for device in self.devices)


class Need(NamedTuple):
    """One replica's share of each of `devices` devices."""

    devices: int
    memory: int
    kv_cache: int


class Fit(NamedTuple):
    hardware: Hardware
    """The machine, or one node."""
    need: Need


def fit_of(
    size: ModelSize,
    params: GenerationParams,
    quantization: str,
    hardware: Hardware,
    wanted: str | None = None,
    adapter: Adapter | None = None,
) -> Fit:
    """The kind of node on which a replica holds the least memory; one with old or no GPUs only if no other will do."""
    fits, refusals = [], {}
    for node in choices(hardware, wanted):
        try:
            if obstacle := lacks_kernels(size, quantization, node):
                hint = "Submit the unquantized model with another quantization_mode, or deploy on another GPU."
                raise SubmissionError("unsupported_scheme", f"{obstacle}.", hint)
            if adapter and node.engine == "vllm" and in_float32(size, node):
                message = f"The model runs in float32 on {node.devices[0].name}, in which vLLM applies no adapter."
                raise SubmissionError("adapter_not_attachable", message, "Set adapter_mode to `auto` or `merge`.")
            fits.append(Fit(node, need_of(size, params, node, adapter)))
        except SubmissionError as refusal:
            refusals[sum(device.memory for device in node.devices)] = refusal
    if not fits:
        raise refusals[max(refusals)]
    return min(
        fits,
        key=lambda fit: (
            (fit.hardware.devices[0].compute_capability or math.inf) < _LEAST_CAPABILITY,
            not fit.hardware.has_gpus,
            fit.need.devices * fit.hardware.devices[0].memory,
            fit.need.devices,
        ),
    )


def choices(hardware: Hardware, wanted: str | None) -> list[Hardware]:
    found = [node for node in hardware.nodes or [hardware] if wanted in (None, node.name)]
    if not found:
        names = ", ".join(repr(node.name) for node in hardware.nodes)
        hint = f"Choose from {names}, or omit `hardware`." if names else "Omit `hardware`: it is for clusters only."
        raise SubmissionError("unknown_hardware", f"hardware {wanted!r} is not in the operator's list.", hint)
    return found


def lacks_kernels(size: ModelSize, quantization: str, hardware: Hardware) -> str | None:
    """Why such weights would not run on these devices. The built-in engine dequantizes, and so needs no kernel."""
    method = vllm_release.METHODS.get(quantization)
    least = max(method.least_capability if method else 0, _LEAST_CAPABILITY)
    for device in hardware.devices if hardware.engine == "vllm" and quantization != "none" else ():
        capability = device.compute_capability
        if capability and (capability < least or (quantization == "w8a8" and capability >= _BLACKWELL)):
            return f"vLLM has no {quantization} kernel for {device.name} (compute capability {capability})"
        if size.avoids_float16 and _lacks_bfloat16(device):
            return f"vLLM has no {quantization} kernel for float32, in which this model runs on {device.name}"
    return None


def in_float32(size: ModelSize, hardware: Hardware) -> bool:
    """Whether a GPU has no 16-bit dtype that suits the model. Its weights and its KV cache then take twice as much."""
    return size.avoids_float16 and any(map(_lacks_bfloat16, hardware.devices))


def _lacks_bfloat16(device: Device) -> bool:
    return (device.compute_capability or math.inf) < _FIRST_WITH_BFLOAT16


def weights_in_memory(size: ModelSize, hardware: Hardware) -> int:
    if in_float32(size, hardware):
        return size.parameters * 4
    if hardware.engine == "vllm":
        return size.cast_bytes or size.weight_bytes
    # The built-in engine dequantizes at load: to 16 bits on a GPU, and to at most 32 on a CPU.
    return size.parameters * (2 if hardware.has_gpus else 4)


def as_cached(size: ModelSize, hardware: Hardware) -> ModelSize:
    """With the size of the KV cache in the dtype that the model runs in."""
    factor = 2 if in_float32(size, hardware) else 1
    return size.model_copy(update={"kv_bytes_per_token": factor * size.kv_bytes_per_token})


def kv_cache_for(size: ModelSize, params: GenerationParams, chats: int, devices: int = 1) -> int:
    """On each device. A chat's candidates share its prompt, so they need the most when the replies are longest."""
    if blocks := blocks_of(size, devices):
        return blocks.cache_for(params, chats)
    output = params.output_limit(1)
    prompt = min(params.max_input_tokens, params.context_length - output)
    return size.kv_bytes_per_token * chats * (prompt + params.best_of * output) // size.kv_shards(devices)


def tokens_in(size: ModelSize, need: Need) -> float:
    """A length that one sequence can reach in the reserved cache."""
    blocks = blocks_of(size, need.devices)
    return blocks.tokens_in(need.kv_cache) if blocks else need.kv_cache // max(size.kv_bytes_per_token, 1)


def batch_size(best_of: int) -> int:
    """How many candidates vLLM writes at once, where it shares a machine."""
    return min(max(_CHATS["vllm"] * best_of, 32), 256)


def rank_limit(adapter: Adapter) -> int:
    """The highest rank that an engine takes, if it is started for this adapter."""
    return next((rank for rank in ADAPTER_RANKS if rank >= adapter.rank), adapter.rank)


def adapter_memory(size: ModelSize, adapter: Adapter | None, hardware: Hardware) -> int:
    """For all slots of an engine that is started for this adapter."""
    if adapter is None:
        return 0
    value_bytes = 4 if in_float32(size, hardware) or (hardware.engine == "builtin" and not hardware.has_gpus) else 2
    return ADAPTER_SLOTS * rank_limit(adapter) * adapter.parameters_per_rank * value_bytes


def need_of(size: ModelSize, params: GenerationParams, hardware: Hardware, adapter: Adapter | None = None) -> Need:
    """The fewest devices that hold the model. The KV cache is full size if it fits, and at least one chat's size."""
    size = as_cached(size, hardware)
    weights = weights_in_memory(size, hardware)
    memories = sorted((device.memory for device in hardware.devices), reverse=True)
    is_builtin_on_cpu = hardware.engine == "builtin" and not hardware.has_gpus
    overhead = _BUILTIN_CPU_OVERHEAD if is_builtin_on_cpu else _OVERHEAD[hardware.engine]
    fixed = least = 0
    for count in _parallel_sizes(size, hardware):
        fixed = math.ceil(1.05 * weights / count) + overhead + adapter_memory(size, adapter, hardware)
        least = max(kv_cache_for(size, params, 1, count), _MIN_KV_CACHE)
        wanted = max(kv_cache_for(size, params, _CHATS[hardware.engine], count), least)
        spare = memories[count - 1] - fixed
        if spare >= least:
            kv_cache = min(wanted, spare)
            return Need(count, fixed + kv_cache, kv_cache)
    cards = Counter(f"{device.name} ({format_bytes(device.memory)})" for device in hardware.devices)
    offered = ", ".join(f"{count} x {card}" for card, count in cards.items()) or "no device"
    where = "a replica runs on one node, which has" if hardware.name else "the deployer has"
    raise SubmissionError(
        "model_too_big",
        f"The model needs {format_bytes(fixed + least)} on each device even when split over the most devices possible "
        f"(its weights take {format_bytes(weights)}), and {where} {offered}.",
        "Choose a smaller quantization_mode or a lower max_input_tokens, or deploy on larger hardware.",
    )


def _parallel_sizes(size: ModelSize, hardware: Hardware) -> list[int]:
    most = len(hardware.devices) if hardware.engine == "vllm" else min(len(hardware.devices), 1)
    return [
        count
        for count in (1, 2, 4, 8, 16)
        if count <= most
        and size.attention_heads % count == 0
        and (size.kv_heads % count == 0 or count % size.kv_heads == 0)
    ]


def format_bytes(count: float) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", 1024)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"
