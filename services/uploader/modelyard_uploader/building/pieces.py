"""Cuts a shard's tensors into pieces of a few megabytes, and converts one piece. Pieces do not depend on each other."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch

from modelyard.errors import SubmissionError
from modelyard_uploader.building import lora, quantize
from modelyard_uploader.building.readers import Reader
from modelyard_uploader.building.shard_task import ShardTask
from modelyard_uploader.findings import DTYPE_BITS, Shard, Step, Tensor
from modelyard_uploader.inspection.pickles import DTYPES
from modelyard_uploader.planning.layout import outputs_of
from modelyard_uploader.planning.schemes import BLOCK

PIECE = 4 * 2**20
# Without its sign, a value is NaN or infinite exactly if its bits are at least these.
_NOT_FINITE = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F80_0000, "F64": 0x7FF0 << 48, "F8_E4M3": 0x7F, "F8_E5M2": 0x7C}


class Piece(NamedTuple):
    uses: list[Step]
    """The steps that have this source."""
    offset: int
    length: int

    def read(self, reader: Reader) -> torch.Tensor:
        (step, *_), offset, length = self
        if step.held is None or offset + length <= step.held:
            return reader.read(step.source, offset, length)
        data = torch.zeros(length, dtype=torch.uint8)
        if offset < step.held:
            data[: step.held - offset] = reader.read(step.source, offset, step.held - offset)
        return data


class Converted(NamedTuple):
    """Bytes by the name of their tensor."""

    outputs: list[tuple[str, memoryview]]
    tied: list[tuple[str, memoryview]]
    """Of tied tensors, as they were before quantizing."""


def pieces_of(shard: Shard) -> Iterator[Piece]:
    for source, group in groupby(shard.steps, lambda step: step.source):
        uses = list(group)
        by_rows = any(step.quantizable or step.is_merged for step in uses)
        unit = BLOCK * _row_size(source) if by_rows and source.size else 8
        length = max(PIECE // unit, 1) * unit
        yield from (Piece(uses, start, min(length, source.size - start)) for start in range(0, source.size, length))


@dataclass
class Converter:
    task: ShardTask
    adapter: dict[str, torch.Tensor]
    device: torch.device

    def __post_init__(self) -> None:
        scheme = self.task.scheme
        self._quantize: quantize.Quantizer = quantize.fast_fp8
        if scheme and not (scheme.name == "fp8" and self.task.method.fast_fp8):
            self._quantize = quantize.through_llmcompressor(scheme)

    def convert(self, piece: Piece, read: torch.Tensor) -> Converted:
        """Several threads call this at once."""
        made = Converted([], [])
        for step in piece.uses:
            data = self._merged(step, read, piece.offset)
            if step.finite and not is_finite(data, step.source.dtype):
                raise not_finite(step, self.task.layout.shard.file.name)
            if step.tied:
                made.tied.append((step.name, data.numpy().data))
            if step.quantizable:
                made.outputs.extend(self._quantized(step, data, is_first=piece.offset == 0))
            else:
                made.outputs.append((step.name, data.numpy().data))
        return made

    def _merged(self, step: Step, data: torch.Tensor, offset: int) -> torch.Tensor:
        if not step.is_merged:
            return data
        return as_bytes(lora.merge(_as_rows(data, step.source), offset // _row_size(step.source), step, self.adapter))

    def _quantized(self, step: Step, data: torch.Tensor, *, is_first: bool) -> Iterator[tuple[str, memoryview]]:
        made = self._quantize(_as_rows(data, step.source).to(self.device))
        planned = outputs_of(step, self.task.scheme)
        for output, tensor in zip(planned, made, strict=False):
            if (tensor.dtype, tensor.shape[1:]) != (DTYPES[output.dtype], output.shape[1:]):
                raise RuntimeError(f"Quantizing gave {tensor.dtype} {list(tensor.shape)} where {output} was planned")
            yield output.name, as_bytes(tensor).numpy().data
        if is_first and len(planned) > len(made):
            # w4a16 also records the shape of the whole matrix.
            yield planned[-1].name, as_bytes(torch.tensor(step.source.shape)).numpy().data


def is_finite(data: torch.Tensor, dtype: str) -> bool:
    """`data` is bytes. Integers compare many times faster than torch tests 16-bit floats."""
    if (least := _NOT_FINITE.get(dtype)) is None:
        return True
    width = DTYPE_BITS[dtype] // 8
    signed, unsigned = (data.numpy().view(f"{kind}{width}") for kind in "iu")
    return int(signed.max()) < least and int(unsigned.max()) < least | 1 << (8 * width - 1)


def _row_size(tensor: Tensor) -> int:
    """A stack of experts counts as one tall matrix."""
    return tensor.shape[-1] * DTYPE_BITS[tensor.dtype] // 8


def _as_rows(data: torch.Tensor, source: Tensor) -> torch.Tensor:
    return data.view(DTYPES[source.dtype]).view(-1, source.shape[-1])


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)


def not_finite(step: Step, file: str) -> SubmissionError:
    merged = ", with the adapter merged in," if step.is_merged else ""
    return SubmissionError(
        "weights_not_finite",
        f"{step.name} in {file}{merged} holds NaN or infinity.",
        "Training diverged, or a cast to float16 overflowed. Submit an earlier checkpoint.",
    )
