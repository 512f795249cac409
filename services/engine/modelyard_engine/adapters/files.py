"""An adapter on disk. It is checked against the model once, and read again whenever it gets a slot."""

import os
import re
import weakref
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError

from modelyard_engine.adapters.config import AdapterError, LoraConfig
from modelyard_engine.adapters.layers import LoraLayer, short_name

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_LARGEST_CONFIG = 2**20
_LARGEST_HEADER = 8 * 2**20


class _Part(NamedTuple):
    """The adapter's share in one layer: the names of two tensors, and the scale of their product."""

    a: str
    b: str
    scale: float


class Adapter:
    def __init__(self, folder: Path, layers: Mapping[str, LoraLayer], max_rank: int) -> None:
        largest = _LARGEST_HEADER + torch.float64.itemsize * max_rank * sum(sum(one.shape) for one in layers.values())
        config = LoraConfig.parse(_checked(folder / CONFIG, _LARGEST_CONFIG).read_bytes())
        # It stays open, so that requests in flight can finish after the adapter is unloaded and its folder is deleted.
        self._file = os.open(_checked(folder / WEIGHTS, largest), os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self._size = os.fstat(self._file).st_size
        content = self._content()
        self._checksum = zlib.crc32(content)
        try:
            tensors = safetensors.torch.load(content)
        except (SafetensorError, KeyError) as error:
            raise AdapterError(f"{WEIGHTS} is not a valid safetensors file: {error}") from None
        self._parts = _parts(tensors, config, layers, max_rank)
        for layer, part in self._parts.items():
            if not all(factor.isfinite().all() for factor in _factors(tensors, layer, part)):
                raise AdapterError(f"{part.a} or its lora_B holds NaN, or overflows {layer.dtype}")

    def read(self) -> dict[LoraLayer, tuple[torch.Tensor, torch.Tensor]]:
        """For each layer that it changes, A and the scaled B."""
        content = self._content()
        if zlib.crc32(content) != self._checksum:
            raise AdapterError(f"{WEIGHTS} has changed since the adapter was loaded")
        tensors = safetensors.torch.load(content)
        del content
        return {layer: _factors(tensors, layer, part) for layer, part in self._parts.items()}

    def _content(self) -> bytes:
        with os.fdopen(self._file, "rb", closefd=False) as file:
            file.seek(0)
            return file.read(self._size)


def _checked(path: Path, largest: int) -> Path:
    if not path.is_file():
        raise AdapterError(f"{path.parent} holds no {path.name}")
    if (size := path.stat().st_size) > largest:
        raise AdapterError(f"{path.name} has {size} bytes, and an adapter that fits this engine has at most {largest}")
    return path


def _parts(
    tensors: dict[str, torch.Tensor], config: LoraConfig, layers: Mapping[str, LoraLayer], max_rank: int
) -> dict[LoraLayer, _Part]:
    if not tensors:
        raise AdapterError(f"{WEIGHTS} holds no tensors")
    keys: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(tensors):
        factor = _FACTOR.fullmatch(key)
        if factor is None or short_name(factor[1]) not in layers:
            raise AdapterError(f"{key} is not the lora_A or lora_B of a linear layer that this engine can adapt")
        keys[factor[1]][factor[2]] = key
    ranks = {name: _rank(name, pair, tensors, layers[short_name(name)]) for name, pair in keys.items()}
    if (rank := max(ranks.values())) > max_rank:
        raise AdapterError(f"its rank {rank} is greater than --max-lora-rank {max_rank}")
    scales = config.scales(ranks)
    parts = {layers[short_name(name)]: _Part(pair["A"], pair["B"], scales[name]) for name, pair in keys.items()}
    if 2 * len(parts) != len(tensors):
        raise AdapterError("it has one layer under two names")
    return parts


def _rank(name: str, pair: dict[str, str], tensors: dict[str, torch.Tensor], layer: LoraLayer) -> int:
    if len(pair) != 2:
        raise AdapterError(f"{name} has only one of lora_A and lora_B")
    a, b = tensors[pair["A"]], tensors[pair["B"]]
    if not (a.is_floating_point() and b.is_floating_point()):
        raise AdapterError(f"the tensors of {name} are not floating-point numbers")
    outputs, inputs = layer.shape
    if a.shape[1:] != (inputs,) or b.shape != (outputs, len(a)):
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise AdapterError(f"lora_A and lora_B of {name} are {shapes}, but the layer is {list(layer.shape)}")
    return len(a)


def _factors(tensors: dict[str, torch.Tensor], layer: LoraLayer, part: _Part) -> tuple[torch.Tensor, torch.Tensor]:
    return tensors[part.a].to(layer.dtype), (tensors[part.b].float() * part.scale).to(layer.dtype)
