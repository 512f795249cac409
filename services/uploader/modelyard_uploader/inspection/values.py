"""Compares the values of two tensors in safetensors files, a few megabytes at a time."""

import math

import torch

from modelyard_uploader.findings import DTYPE_BITS, PLAIN_FLOATS, Tensor
from modelyard_uploader.inspection.pickles import DTYPES
from modelyard_uploader.sources.files import File, read_range

_VALUES = 2**23


def are_equal(file: File, tensor: Tensor, other_file: File, other: Tensor, most: int | None = None) -> bool:
    """With `most`, only the first so many values are compared."""
    if tensor.shape != other.shape or not {tensor.dtype, other.dtype} <= set(PLAIN_FLOATS):
        return False
    count = min(math.prod(tensor.shape), most or math.prod(tensor.shape))
    spans = ((first, min(first + _VALUES, count)) for first in range(0, count, _VALUES))
    return all(torch.equal(_read(file, tensor, *span), _read(other_file, other, *span)) for span in spans)


def _read(file: File, tensor: Tensor, first: int, end: int) -> torch.Tensor:
    width = DTYPE_BITS[tensor.dtype] // 8
    data = bytearray(read_range(file, tensor.start + first * width, tensor.start + end * width))
    return torch.frombuffer(data, dtype=DTYPES[tensor.dtype]).float()
