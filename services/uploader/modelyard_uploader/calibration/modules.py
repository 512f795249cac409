"""Loads a model for calibration, and finds the linear layer that holds each matrix of its checkpoint."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from llmcompressor.modeling.moe.linearize import linearize_moe
from safetensors import safe_open

from modelyard_uploader.inspection import architecture
from modelyard_uploader.inspection.shapes import Skeleton
from modelyard_uploader.planning.layout import ShardLayout

# By the ending of a checkpoint's name, for experts that transformers fuses and llmcompressor takes apart again.
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def load(folder: Path, layouts: Sequence[ShardLayout], dtype: torch.dtype) -> tuple[Any, dict[str, torch.nn.Linear]]:
    """The model, and its layers to quantize by the names of their weights in the checkpoint."""
    skeleton = Skeleton(architecture.build(json.loads((folder / "config.json").read_bytes())))
    model = linearize_moe(type(skeleton.model).from_pretrained(folder, dtype=dtype))
    modules, found = dict(model.named_modules()), {}
    for layout in layouts:
        with safe_open(folder / layout.name, framework="pt") as stored:
            for name in (step.name for step in layout.shard.steps if step.quantizable):
                module = modules.get(_module_name(skeleton, name))
                # Loading may permute or split a matrix, and then its calibrated form is not the checkpoint's.
                if not (isinstance(module, torch.nn.Linear) and module.weight.equal(stored.get_tensor(name).to(dtype))):
                    raise ValueError(f"transformers does not load {name} as one linear layer")
                found[name] = module
    return model, found


def _module_name(skeleton: Skeleton, name: str) -> str:
    place = skeleton.place(name)
    assert place is not None
    owner = place.key.rpartition(".")[0]
    if place.converter and (expert := re.search(r"\.(\d+)\.(\w+)\.weight$", name)):
        return f"{owner}.{expert[1]}.{_PROJECTIONS.get(expert[2], expert[2])}"
    return owner
