"""A checkpoint's tensors, with compressed-tensors weights turned back into plain ones as they are read.

transformers can load such a checkpoint itself, but then also simulates the quantization of activations at every step.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.utils.match import match_name
from safetensors import SafetensorError, safe_open

Stored = Any
"""A tensor that is not read until it is indexed with `[...]`, which is how transformers takes its weights."""

# Activations and the KV cache are not quantized here.
_UNUSED = ("input_scale", "input_zero_point", "input_global_scale", "output_scale", "k_scale", "v_scale", "q_scale")


class CheckpointError(Exception):
    """The folder does not hold a model that can be served."""


def open_tensors(folder: Path) -> dict[str, Stored]:
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    tensors: dict[str, Stored] = {}
    for name in sorted(names):
        if Path(name).name != name or not (folder / name).is_file():
            raise CheckpointError(f"the checkpoint lacks the file {name}")
        try:
            shard = safe_open(folder / name, framework="pt")
        except SafetensorError as error:
            raise CheckpointError(f"{name} is not a valid safetensors file: {error}") from None
        tensors |= {key: shard.get_slice(key) for key in shard.keys()}  # noqa: SIM118
    return tensors


def dequantized(tensors: dict[str, Stored], quantization: dict[str, Any]) -> dict[str, Stored]:
    """`quantization` is the `quantization_config` of a compressed-tensors checkpoint."""
    for feature in ("transform_config", "sparsity_config"):
        if quantization.get(feature) and quantization[feature].get("format") != "dense":
            raise CheckpointError(f"the built-in engine cannot undo this checkpoint's {feature}")
    config = QuantizationConfig.model_validate(quantization)
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if part not in _UNUSED:
            modules[module][part] = tensor
    plain: dict[str, Stored] = {}
    for module, parts in modules.items():
        if "weight_scale" in parts:
            weight = {part: parts.pop(part) for part in list(parts) if part.startswith("weight")}
            parts["weight"] = _Compressed(module, weight, config)
        plain |= {f"{module}.{part}" if module else part: tensor for part, tensor in parts.items()}
    for name, tensor in plain.items():
        if name.endswith(".weight") and not isinstance(tensor, _Compressed) and "8" in tensor.get_dtype():
            raise CheckpointError(f"{name} is quantized, but the checkpoint lacks {name}_scale")
    return plain


class _Compressed:
    """Dequantized only when it is asked for, so that a load never holds the model twice."""

    def __init__(self, module: str, parts: dict[str, Stored], config: QuantizationConfig) -> None:
        if not parts.keys() & {"weight", "weight_packed"}:
            raise CheckpointError(f"the checkpoint lacks {module}.weight, and has only its scale")
        if "weight_g_idx" in parts:
            raise CheckpointError(f"the built-in engine cannot undo the reordered groups of {module}")
        self._parts = parts
        self._scheme = _scheme_of(module, config)
        self._format = self._scheme.format or config.format
        if self._format == "mixed-precision":
            self._format = infer_module_format(torch.nn.Linear, self._scheme)

    def __getitem__(self, index: Any) -> Any:
        compressor = BaseCompressor.get_value_from_registry(getattr(self._format, "value", self._format))
        parts = {part: tensor[...] for part, tensor in self._parts.items()}
        return compressor.decompress(parts, self._scheme)["weight"][index]


def _scheme_of(module: str, config: QuantizationConfig) -> QuantizationScheme:
    schemes = [scheme for scheme in config.config_groups.values() if scheme.weights]
    by_name = [scheme for scheme in schemes if any(match_name(module, target) for target in scheme.targets)]
    by_class = [scheme for scheme in schemes if "Linear" in scheme.targets]
    if not (by_name or by_class or len(schemes) == 1):
        raise CheckpointError(f"{module} is quantized, but no group of quantization_config targets it")
    return (by_name or by_class or schemes)[0]
