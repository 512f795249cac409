"""Lists the tensors of a `.bin` checkpoint from its pickle alone, with torch's weights-only unpickler."""

import io
import pickle
import re
import warnings
import zipfile
from typing import IO, Any

import torch
from torch._weights_only_unpickler import Unpickler

from modelyard.errors import ModelyardError, SubmissionError
from modelyard_uploader.findings import Tensor
from modelyard_uploader.sources.files import File, read_range

MAX_PICKLE = 64 * 2**20
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class _Seekable(io.RawIOBase):
    """Each read is a Range request."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0
        self._allowance = 2 * MAX_PICKLE

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._file.size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._allowance -= len(buffer)
        if self._allowance < 0:
            raise ValueError("its list of tensors is too long")
        data = read_range(self._file, self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _WithoutData(Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Any] = {}

    def persistent_load(self, saved_id: tuple[Any, ...]) -> Any:
        _, storage_type, key, _, count, *_ = saved_id
        dtype = torch.uint8 if storage_type is torch.UntypedStorage else storage_type.dtype
        if key not in self.storages:
            self.storages[key] = torch.empty(count, dtype=dtype, device="meta")._typed_storage()  # type: ignore[no-untyped-call]
        return self.storages[key]


def list_tensors(file: File, *, is_zip: bool) -> tuple[list[Tensor], dict[str, str]]:
    """The tensors, and for each that is the same memory as an earlier one, that one's name."""
    # torch's archives have no comment, so their last record has a fixed place. zipfile would search 64 KiB for it.
    if is_zip and not read_range(file, max(file.size - 22, 0), file.size).startswith(b"PK\x05\x06"):
        raise _truncated(file)
    # Use small reads for a small file, so that its weights are not downloaded either.
    with io.BufferedReader(_Seekable(file), min(max(file.size // 4096, 256), 2**16)) as remote:
        try:
            with warnings.catch_warnings(action="ignore"):
                state = _from_zip(remote) if is_zip else _from_legacy(file, remote)
        except ModelyardError:
            raise
        except Exception as error:
            raise unloadable(file, error) from None
    if not isinstance(state, dict) or not all(_is_plain(name, tensor) for name, tensor in state.items()):
        raise unloadable(file, ValueError("it is not a flat dictionary of tensors"))
    first: dict[tuple[Any, ...], str] = {}
    aliases = {}
    for name, tensor in state.items():
        memory = (tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride())
        if first.setdefault(memory, name) != name:
            aliases[name] = first[memory]
    return [Tensor(name, _NAMES[tensor.dtype], tuple(tensor.shape)) for name, tensor in state.items()], aliases


def unloadable(file: File, error: Exception) -> SubmissionError:
    hint = "Save the model as safetensors, with `save_pretrained`."
    if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
        message = f"{file.name} would run {named[1][:200]} when loaded; only tensors are read from a pickle."
        return SubmissionError("unsafe_pickle", message, hint)
    return SubmissionError("invalid_weights", f"{file.name} cannot be read: {str(error)[:300]}.", hint)


def _from_zip(remote: IO[bytes]) -> Any:
    with zipfile.ZipFile(remote) as archive:
        entry = next((entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl")), None)
        if entry is None or entry.file_size > MAX_PICKLE:
            raise ValueError("it has no data.pkl within the size limit")
        return _WithoutData(io.BytesIO(archive.read(entry))).load()  # type: ignore[no-untyped-call]


def _from_legacy(file: File, remote: IO[bytes]) -> Any:
    """Before torch 1.6: five pickles, of which the fourth is the state, and then each storage behind its length."""
    unpicklers = [_WithoutData(remote) for _ in range(5)]
    loaded = [unpickler.load() for unpickler in unpicklers]  # type: ignore[no-untyped-call]
    if file.size < remote.tell() + sum(8 + storage._nbytes() for storage in unpicklers[3].storages.values()):
        raise _truncated(file)
    return loaded[3]


def _is_plain(name: object, tensor: object) -> bool:
    is_tensor = isinstance(tensor, torch.Tensor) and tensor.dtype in _NAMES and tensor.layout == torch.strided
    return isinstance(name, str) and is_tensor


def _truncated(file: File) -> SubmissionError:
    message = f"{file.name} ends after {file.size} bytes, before all of its tensors."
    return SubmissionError("shard_truncated", message, "The file is truncated. Save or upload it again.")
