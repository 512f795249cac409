"""The exact layout of the artifact's files, computed before any weight is read. A known header lets a shard stream."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from modelyard_uploader.findings import DTYPE_BITS, Contents, Description, Shard, Step, Tensor
from modelyard_uploader.planning.schemes import Scheme
from modelyard_uploader.sources.documents import dump_json

DESCRIPTION_NAME = "modelyard-description.json"


@dataclass(frozen=True)
class ShardLayout:
    name: str
    shard: Shard
    """With each step's `quantizable` meaning that it is quantized."""
    tensors: list[Tensor]
    """In the file's order."""
    header: bytes

    @property
    def size(self) -> int:
        return len(self.header) + sum(tensor.size for tensor in self.tensors)


def lay_out(shards: Sequence[Shard], scheme: Scheme | None) -> list[ShardLayout]:
    layouts = []
    for number, shard in enumerate(shards, 1):
        if scheme:
            steps = [piece for step in shard.steps for piece in step.pieces or [step]]
        else:
            steps = [step._replace(quantizable=False, pieces=()) for step in shard.steps]
        # In the order in which they are made, but for those that would leave their successors misaligned.
        tensors = [tensor for step in steps for tensor in outputs_of(step, scheme)]
        tensors.sort(key=lambda tensor: 64 - DTYPE_BITS[tensor.dtype] if tensor.size % 8 else 0)
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        layouts.append(ShardLayout(name, shard._replace(steps=tuple(steps)), tensors, header_of(tensors)))
    return layouts


def unquantized(layout: ShardLayout) -> ShardLayout:
    """The same shard with its matrices as they are. Fused experts stay taken apart."""
    steps = tuple(step._replace(quantizable=False) for step in layout.shard.steps)
    return replace(lay_out([layout.shard._replace(steps=steps)], None)[0], name=layout.name)


def outputs_of(step: Step, scheme: Scheme | None) -> list[Tensor]:
    tensor = Tensor(step.name, step.source.dtype, step.source.shape)
    return scheme.outputs(tensor) if scheme and step.quantizable else [tensor]


def documents(
    description: Description, contents: Contents, layouts: Sequence[ShardLayout], scheme: Scheme | None, *, untie: bool
) -> dict[str, bytes]:
    """Every file but the weights."""
    config = dict(contents.config)
    if scheme:
        config["quantization_config"] = scheme.config(contents.left_alone)
    if untie:
        config["tie_word_embeddings"] = False
        if isinstance(config.get("text_config"), dict):
            config["text_config"] = config["text_config"] | {"tie_word_embeddings": False}
    files = contents.documents | {
        "config.json": dump_json(config),
        DESCRIPTION_NAME: description.model_dump_json(indent=1).encode(),
    }
    if description.kind == "chat":
        ids = contents.token_ids | {"eos_token_id": contents.token_ids["eos_token_id"] or None}
        files["generation_config.json"] = dump_json({key: value for key, value in ids.items() if value is not None})
    if len(layouts) > 1:
        total = sum(tensor.size for layout in layouts for tensor in layout.tensors)
        homes = {tensor.name: layout.name for layout in layouts for tensor in layout.tensors}
        files["model.safetensors.index.json"] = dump_json({"metadata": {"total_size": total}, "weight_map": homes})
    return files


def header_of(tensors: list[Tensor]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        start, end = end, end + tensor.size
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
