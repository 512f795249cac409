"""Repacks linear layers into the layout of oneDNN or FBGEMM, which makes small batches much faster on a CPU."""

import platform
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from modelyard_engine.model.loading import Model

# A head that shares its weights with the embedding has to be copied, and no memory is reserved for that.
_LARGEST_COPY = 128 * 2**20
_USUAL_ROWS = 8
_COMPARED_ROWS = 256
# Half of float16's smallest step, which is all that a bfloat16 weight in its range can lose.
_HARMLESS_ERROR = 2**-25


class PackedLinear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.shape = tuple(weight.shape)
        weight, bias = weight.contiguous(), None if bias is None else bias.data
        self.is_halved = _fits_in_float16(weight)
        if self.is_halved:
            # It still computes in float32, but a step reads half as many bytes.
            self._arguments: tuple[Any, ...] = (torch.ops.quantized.linear_prepack_fp16(weight, bias),)
            self._multiply = torch.ops.quantized.linear_dynamic_fp16.default
        else:
            self._arguments = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS), bias, "none", [], ""
            self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = self._multiply(rows, *self._arguments)
        return product


def _fits_in_float16(weight: torch.Tensor) -> bool:
    """Whether it is a float32 weight that came from a checkpoint of 16 bits or fewer."""
    if weight.dtype != torch.float32 or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return False
    return all((rows.half() - rows).abs_().max() <= _HARMLESS_ERROR for rows in torch.split(weight, _COMPARED_ROWS))


def can_pack(model: Model) -> bool:
    on_x86 = model.device.type == "cpu" and platform.machine() in ("x86_64", "AMD64")
    return on_x86 and bool(torch.backends.mkldnn.is_available())  # type: ignore[no-untyped-call]


def pack(model: Model) -> None:
    """In place. A model that reads a layer's weight instead of calling the layer breaks: check it afterwards."""
    embedding = model.get_input_embeddings().weight
    # Names, not modules: each old layer is freed as soon as it is replaced.
    for name in [name for name, module in model.named_modules() if type(module) in (torch.nn.Linear, Conv1D)]:
        layer = model.get_submodule(name)
        weight = layer.weight.data
        tied = weight.data_ptr() == embedding.data_ptr()
        if not (tied and weight.dtype == torch.float32 and weight.nbytes > _LARGEST_COPY):
            model.set_submodule(name, PackedLinear(weight.t() if type(layer) is Conv1D else weight, layer.bias))
