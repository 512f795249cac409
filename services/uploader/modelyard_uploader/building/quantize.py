"""Quantizes rows of a matrix. Every scheme treats each 128 rows separately, so a matrix can be streamed in pieces."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

from modelyard.domain.engines.sizing import GIB
from modelyard_uploader.planning.schemes import Scheme

Quantizer = Callable[[torch.Tensor], list[torch.Tensor]]
"""From rows to their values and their scales, on the same device."""

_FP8_MAX = 448.0
# Small enough for the intermediate results to stay in the processor's cache.
_CACHED_VALUES = 2**18
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_GPU_MEMORY = 2 * GIB


def fast_fp8(rows: torch.Tensor) -> list[torch.Tensor]:
    """llmcompressor's arithmetic, in its order and dtype, without its modules, observers and copies."""
    values = torch.empty(rows.shape, dtype=torch.float8_e4m3fn, device=rows.device)
    integer = _INTEGERS[rows.element_size()]
    # Without their signs, floats are ordered as their bits are, and integers compare faster.
    largest = (rows.view(integer) & torch.iinfo(integer).max).amax(dim=1, keepdim=True)
    # Given a plain number, CUDA would multiply by its reciprocal, which can differ from the CPU in the last bit.
    scales = largest.view(rows.dtype) / rows.new_full((), _FP8_MAX)
    # A normal scale is so exact that the cast rounds the largest quotient to the limit by itself.
    may_overflow = bool((scales < torch.finfo(rows.dtype).tiny).any())
    scales.masked_fill_(scales == 0, torch.finfo(rows.dtype).eps)
    step = len(rows) if rows.is_cuda else max(_CACHED_VALUES // rows.shape[1], 1)
    for start in range(0, len(rows), step):
        block = rows[start : start + step] / scales[start : start + step]
        values[start : start + step] = block.clamp_(-_FP8_MAX, _FP8_MAX) if may_overflow else block
    return [values, scales]


@cache
def through_llmcompressor(scheme: Scheme) -> Quantizer:
    from compressed_tensors.quantization import QuantizationConfig
    from llmcompressor.entrypoints.model_free.converter import ModelFreePtqConverter
    from llmcompressor.entrypoints.model_free.validate import validate_config

    converter = ModelFreePtqConverter(validate_config(QuantizationConfig.model_validate(scheme.config([])), None, ()))
    values = "linear.weight_packed" if scheme.name == "w4a16" else "linear.weight"

    def quantize(rows: torch.Tensor) -> list[torch.Tensor]:
        made = converter.process({"linear.weight": rows})
        return [made[values], made["linear.weight_scale"]]

    return quantize


@cache
def free_device(gpus: tuple[str, ...]) -> torch.device:
    """One of these on which next to no memory is in use, else the CPU. The ledger does not know of other programs."""
    if not gpus:
        return torch.device("cpu")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    with suppress(Exception):
        for index in range(torch.cuda.device_count()):
            # Asked through NVML: a CUDA context would itself take memory from an engine's GPU.
            if torch.cuda.device_memory_used(index) < _GPU_MEMORY:
                device = torch.device("cuda", index)
                torch.ones(1, device=device).to(torch.float8_e4m3fn).cpu()
                return device
    return torch.device("cpu")
