"""Lists the tensors of a weights file from its header."""

import hashlib
import json
from typing import Any, NamedTuple

from modelyard.errors import SubmissionError
from modelyard_uploader.findings import DTYPE_BITS, Tensor
from modelyard_uploader.inspection import pickles
from modelyard_uploader.sources.documents import refuse_lfs_pointer
from modelyard_uploader.sources.files import File, read_range

# The safetensors library reads no longer header.
MAX_HEADER = 100_000_000
_AGAIN = "Save or upload the file again."


class Header(NamedTuple):
    file: File
    tensors: list[Tensor]
    digest: str | None = None
    aliases: dict[str, str] = {}  # noqa: RUF012
    """In a pickle: tensors that are the same memory as an earlier one, and that one's name."""


def read_header(file: File) -> Header:
    beginning = read_range(file, 0, 32)
    refuse_lfs_pointer(file, beginning)
    # Detect the format from the contents, because file extensions are sometimes wrong.
    if beginning[8:9] != b"{" and beginning.startswith((b"PK\x03\x04", b"\x80")):
        tensors, aliases = pickles.list_tensors(file, is_zip=beginning.startswith(b"PK"))
        return Header(file, tensors, aliases=aliases)
    length = int.from_bytes(beginning[:8], "little")
    if len(beginning) < 9:
        raise _truncated(file, 10)
    if beginning[8:9] != b"{" or length > MAX_HEADER:
        raise _invalid(file, "it starts like neither a safetensors file nor a torch checkpoint")
    if 8 + length > file.size:
        raise _truncated(file, 8 + length)
    header = read_range(file, 0, 8 + length)
    return Header(file, parse_header(file, header), hashlib.sha256(header).hexdigest())


def parse_header(file: File, header: bytes) -> list[Tensor]:
    """In the file's order. `header` includes its eight bytes of length."""
    try:
        entries = json.loads(header[8:].decode())
    except (ValueError, RecursionError):
        raise _invalid(file, "its header is not JSON") from None
    tensors = [_tensor(file, name, entry, len(header)) for name, entry in entries.items() if name != "__metadata__"]
    tensors.sort(key=lambda tensor: (tensor.start, tensor.size))
    end = len(header)
    for tensor in tensors:
        if tensor.start != end:
            raise _invalid(file, f"{tensor.name[:200]} overlaps another tensor or follows a gap")
        end += tensor.size
    if end > file.size:
        raise _truncated(file, end)
    if end < file.size:
        raise _invalid(file, f"{file.size - end} bytes follow its last tensor")
    return tensors


def _tensor(file: File, name: str, entry: Any, base: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]} if (
            dtype in DTYPE_BITS and len(shape) <= 16 and all(type(n) is int and 0 <= n < 2**48 for n in shape)
        ):
            tensor = Tensor(name, dtype, tuple(shape), base + start)
            if tensor.size == end - start:
                return tensor
    raise _invalid(file, f"the dtype, shape and offsets of {name[:200]!r} do not agree")


def _invalid(file: File, cause: str) -> SubmissionError:
    return SubmissionError("invalid_weights", f"{file.name} cannot be read: {cause}.", _AGAIN)


def _truncated(file: File, needed: int) -> SubmissionError:
    message = f"{file.name} has {file.size} bytes, but its header needs {needed}."
    return SubmissionError("shard_truncated", message, f"The file is truncated. {_AGAIN}")
