"""The schemes: how compressed-tensors describes them, what they make of a matrix, and which shapes they take."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from modelyard.errors import SubmissionError
from modelyard_uploader.findings import Matrices, Quantized, Tensor
from modelyard_uploader.planning.vllm_quantization import modelopt_method, refused_option

SchemeName = Literal["fp8", "fp8_block", "w8a8", "w4a16", "w4a16_gptq", "w4a16_autoround"]
METHOD = "compressed-tensors"
BLOCK = 128


class Scheme(NamedTuple):
    name: SchemeName
    group: int = 0
    """For four bits, the columns that share a scale."""
    calibration: str = ""
    """For a calibrated scheme, a hash of its method and its data. Planning leaves it empty."""

    @property
    def format(self) -> Literal["fp8", "fp8_block", "w8a8", "w4a16"]:
        """Calibration chooses other values for the same tensors."""
        return "w4a16" if self.name == "w4a16_gptq" or self.name == "w4a16_autoround" else self.name

    @property
    def is_calibrated(self) -> bool:
        return self.name != self.format

    def outputs(self, weight: Tensor) -> list[Tensor]:
        """The tensors that take a weight's place. Scales keep its dtype."""
        rows, columns = weight.shape
        scale = f"{weight.name}_scale"
        match self.format:
            case "fp8" | "w8a8":
                values = "F8_E4M3" if self.name == "fp8" else "I8"
                return [Tensor(weight.name, values, weight.shape), Tensor(scale, weight.dtype, (rows, 1))]
            case "fp8_block":
                blocks = (rows // BLOCK, columns // BLOCK)
                return [Tensor(weight.name, "F8_E4M3", weight.shape), Tensor(scale, weight.dtype, blocks)]
            case "w4a16":
                return [
                    Tensor(f"{weight.name}_packed", "I32", (rows, columns // 8)),
                    Tensor(scale, weight.dtype, (rows, columns // self.group)),
                    Tensor(f"{weight.name}_shape", "I64", (2,)),
                ]

    def bytes_saved(self, matrices: Iterable[Matrices]) -> int:
        weights = ((Tensor("", kind.dtype, (kind.rows, kind.columns)), kind.count) for kind in matrices)
        return sum(count * (weight.size - sum(made.size for made in self.outputs(weight))) for weight, count in weights)

    def misfit(self, matrices: Iterable[Matrices], ranks: int, kv_heads: int) -> str | None:
        """Why an engine could not load the model in this scheme across that many GPUs."""
        row_unit, column_unit = {"fp8_block": (BLOCK, BLOCK), "w4a16": (1, self.group)}.get(self.format, (0, 0))
        for kind in matrices if row_unit else ():
            rows = kind.rows / {"rows": ranks, "kv_rows": min(ranks, kv_heads)}.get(kind.split, 1)
            columns = kind.columns / (ranks if kind.split == "columns" else 1)
            for count, unit, what in ((columns, column_unit, "columns"), (rows, row_unit, "rows")):
                if count % unit:
                    where = f" on each of {ranks} GPUs" if ranks > 1 else ""
                    return f"{kind.example} has {count:.10g} {what}{where}, which is not a multiple of {unit}"
        return None

    def config(self, ignore: list[str]) -> dict[str, Any]:
        """config.json's `quantization_config`. A test checks that it equals llmcompressor's presets."""
        number = {"num_bits": 8, "type": "int" if self.format in ("w8a8", "w4a16") else "float", "symmetric": True}
        weights: dict[str, Any] = number | {"strategy": "channel", "dynamic": False}
        activations: dict[str, Any] | None = number | {"strategy": "token", "dynamic": True}
        if self.name == "fp8_block":
            weights |= {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
            activations = number | {"strategy": "group", "group_size": BLOCK, "dynamic": True}
        if self.format == "w4a16":
            weights |= {"num_bits": 4, "strategy": "group", "group_size": self.group}
            activations = None
        stored_as = "pack-quantized" if self.format == "w4a16" else f"{number['type']}-quantized"
        group = {"targets": ["Linear"], "weights": weights, "input_activations": activations, "format": stored_as}
        return {
            "quant_method": METHOD,
            "format": stored_as,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ignore,
        }


def variants(name: SchemeName) -> list[Scheme]:
    """The best first. Smaller groups suit more widths, and cost more scales."""
    return [Scheme(name, group) for group in (128, 64, 32)] if Scheme(name).format == "w4a16" else [Scheme(name)]


def recognize(config: dict[str, Any]) -> Quantized | None:
    """How a checkpoint with this config.json is quantized already."""
    text = config.get("text_config")
    stated = config.get("quantization_config") or (text.get("quantization_config") if isinstance(text, dict) else None)
    if not stated:
        return Quantized(method="mlx", scheme=None) if isinstance(config.get("quantization"), dict) else None
    if not isinstance(stated, dict):
        message = "config.json's quantization_config should be an object."
        raise SubmissionError("invalid_config", message, "Fix config.json, or save the model again.")
    older = "bitsandbytes" if stated.get("load_in_4bit") or stated.get("load_in_8bit") else "unknown"
    method = str(stated.get("quant_method") or ("mlx" if "quantization" in config else older)).lower()[:50]
    method = method if method.isprintable() else "unknown"
    method = modelopt_method(stated) if method == "modelopt" else method
    if method == "fp8":
        return Quantized(method=method, scheme="fp8_block" if stated.get("weight_block_size") else "fp8")
    groups = stated.get("config_groups")
    found = {_scheme_of(group) for group in groups.values()} if method == METHOD and isinstance(groups, dict) else set()
    # Rotated or sparse weights are none of our schemes, whatever their number of bits.
    extras = (stated.get(key) for key in ("transform_config", "sparsity_config"))
    is_plain = not any(isinstance(extra, dict) and extra and extra.get("format") != "dense" for extra in extras)
    scheme = found.pop() if len(found) == 1 and is_plain else None
    return Quantized(method=method, scheme=scheme, refused_by_vllm=refused_option(method, stated))


def _scheme_of(group: object) -> SchemeName | None:
    match group:
        case {"weights": {"actorder": "group" | "dynamic" | True}}:
            return None
        case {"weights": {"num_bits": 8, "type": "float", "strategy": "block"}}:
            return "fp8_block"
        case {"weights": {"num_bits": 8, "type": "float", "strategy": "channel" | "tensor"}}:
            return "fp8"
        case {"weights": {"num_bits": 8, "type": "int"}, "input_activations": {"num_bits": 8}}:
            return "w8a8"
        case {"weights": {"num_bits": 4, "type": "int"}, **rest} if not rest.get("input_activations"):
            return "w4a16"
    return None
