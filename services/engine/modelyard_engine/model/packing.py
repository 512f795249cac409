"""Repacks linear layers into oneDNN's layout, which makes small batches up to twice as fast on a CPU."""

import platform

import torch
from transformers.pytorch_utils import Conv1D

from modelyard_engine.model.loading import Model

# A head that shares its weights with the embedding has to be copied, and no memory is reserved for that.
_LARGEST_COPY = 128 * 2**20
_USUAL_ROWS = 8


class PackedLinear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
        self.bias = None if bias is None else bias.data
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = self._multiply(rows, self.weight, self.bias, "none", [], "")
        return product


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
