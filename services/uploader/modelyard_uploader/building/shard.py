"""Converts one shard from its source to the store, a few megabytes at a time. Runs in a child process."""

import hashlib
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import torch

from modelyard.artifacts.manifest import StoredFile
from modelyard.errors import SubmissionError
from modelyard_uploader.building import lora, quantize, readers
from modelyard_uploader.building.shard_task import FinishedShard, ShardTask
from modelyard_uploader.building.writers import FileWriter, PartWriter, TensorWriter
from modelyard_uploader.findings import DTYPE_BITS, Step, Tensor
from modelyard_uploader.inspection.pickles import DTYPES
from modelyard_uploader.planning.layout import outputs_of
from modelyard_uploader.planning.schemes import BLOCK

_PIECE = 4 * 2**20
# Without its sign, a value is NaN or infinite exactly if its bits are at least these.
_NOT_FINITE = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F80_0000, "F64": 0x7FF0 << 48, "F8_E4M3": 0x7F, "F8_E5M2": 0x7C}


def convert(task: ShardTask, report: readers.Report) -> FinishedShard:
    torch.set_num_threads(task.method.threads)
    layout, shard = task.layout, task.layout.shard
    device = quantize.free_device(task.method.gpus)
    adapter = readers.load(shard.file, task.adapter) if task.adapter else {}
    reader = _open(task, adapter, report)
    to = task.destination
    parts = FileWriter(to) if isinstance(to, Path) else PartWriter(to, layout.size)
    writer = TensorWriter(layout, parts)
    tied = {step.name: hashlib.sha256() for step in shard.steps if step.tied}

    for source, group in groupby(shard.steps, lambda step: step.source):
        uses = list(group)
        by_rows = any(step.quantizable or step.is_merged for step in uses)
        for offset, count in _pieces(source, by_rows=by_rows):
            piece = _read(reader, uses[0], offset, count)
            for step in uses:
                data = _merged(step, piece, offset, adapter)
                if step.finite and not is_finite(data, source.dtype):
                    # A damaged download looks the same, and is not the submission's fault.
                    reader.finish()
                    raise not_finite(step, shard.file.name)
                if step.tied:
                    tied[step.name].update(data.numpy().data)
                if step.quantizable:
                    _write_quantized(writer, task, step, _as_rows(data, source).to(device), is_first=offset == 0)
                else:
                    writer.write(step.name, data.numpy().data)
    reader.finish()
    etags = parts.finish()
    return FinishedShard(
        file=StoredFile(name=layout.name, size=layout.size, sha256=parts.sha256.hexdigest()),
        etags=etags,
        tied_digests=[digest.hexdigest() for digest in tied.values()],
        device=str(device),
    )


def is_finite(data: torch.Tensor, dtype: str) -> bool:
    """`data` is bytes. Integers compare many times faster than torch tests 16-bit floats."""
    if (least := _NOT_FINITE.get(dtype)) is None:
        return True
    width = DTYPE_BITS[dtype] // 8
    signed, unsigned = (data.numpy().view(f"{kind}{width}") for kind in "iu")
    return int(signed.max()) < least and int(unsigned.max()) < least | 1 << (8 * width - 1)


def _open(task: ShardTask, adapter: dict[str, torch.Tensor], report: readers.Report) -> readers.Reader:
    shard = task.layout.shard
    if task.is_adapter:
        return readers.LoadedReader(adapter)
    if shard.header_digest:
        return readers.StreamReader(shard.file, shard.header_digest, report)
    copy = task.scratch / f"{task.layout.name}.source"
    try:
        readers.download(shard.file, copy, report)
        return readers.LoadedReader(readers.load(shard.file, copy))
    finally:
        # A mapped file stays readable, and its space is freed with the last tensor.
        copy.unlink(missing_ok=True)


def _pieces(tensor: Tensor, *, by_rows: bool) -> Iterator[tuple[int, int]]:
    """Offsets and lengths in bytes."""
    unit = BLOCK * _row_size(tensor) if by_rows and tensor.size else 8
    length = max(_PIECE // unit, 1) * unit
    return ((offset, min(length, tensor.size - offset)) for offset in range(0, tensor.size, length))


def _row_size(tensor: Tensor) -> int:
    """A stack of experts counts as one tall matrix."""
    return tensor.shape[-1] * DTYPE_BITS[tensor.dtype] // 8


def _read(reader: readers.Reader, step: Step, offset: int, count: int) -> torch.Tensor:
    if step.held is None or offset + count <= step.held:
        return reader.read(step.source, offset, count)
    piece = torch.zeros(count, dtype=torch.uint8)
    if offset < step.held:
        piece[: step.held - offset] = reader.read(step.source, offset, step.held - offset)
    return piece


def _merged(step: Step, piece: torch.Tensor, offset: int, adapter: dict[str, torch.Tensor]) -> torch.Tensor:
    if not step.is_merged:
        return piece
    return as_bytes(lora.merge(_as_rows(piece, step.source), offset // _row_size(step.source), step, adapter))


def _write_quantized(writer: TensorWriter, task: ShardTask, step: Step, rows: torch.Tensor, *, is_first: bool) -> None:
    assert task.scheme is not None
    fast = task.scheme.name == "fp8" and task.method.fast_fp8
    made = (quantize.fast_fp8 if fast else quantize.through_llmcompressor(task.scheme))(rows)
    planned = outputs_of(step, task.scheme)
    for output, tensor in zip(planned, made, strict=False):
        if (tensor.dtype, tensor.shape[1:]) != (DTYPES[output.dtype], output.shape[1:]):
            raise RuntimeError(f"Quantizing gave {tensor.dtype} {list(tensor.shape)} where {output} was planned")
        writer.write(output.name, as_bytes(tensor).numpy().data)
    if is_first and len(planned) > len(made):
        # w4a16 also records the shape of the whole matrix.
        writer.write(planned[-1].name, as_bytes(torch.tensor(step.source.shape)).numpy().data)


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
