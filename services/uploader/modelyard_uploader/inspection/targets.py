"""Chooses the weights to quantize: only the language model's linear layers and experts."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any, Literal

import torch
from transformers.pytorch_utils import Conv1D

from modelyard_uploader.findings import PLAIN_FLOATS, Matrices, Step
from modelyard_uploader.inspection.shapes import Skeleton

# Whole parts of a name: `gate` is a router, but `gate_proj` is an ordinary projection.
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate|pooler)(\.|$)")
_TOWER = re.compile(r"vision|visual|audio|image|projector|connector")
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_ROW_PARALLEL = {"o_proj", "out_proj", "down_proj", "w2", "c_proj", "fc2", "fc_out", "dense", "dense_4h_to_h"}


class Targets:
    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton = skeleton
        model = skeleton.model
        decoder = model.get_decoder()
        self._body = {id(module) for module in (model.base_model if decoder is model else decoder).modules()}
        self._is_in_reach = cache(self._reaches)
        self.obstacle: str | None = None
        """Why quantizing the marked weights would leave most of the model as it is."""

    def mark(self, step: Step) -> Step:
        skeleton, tensor = self._skeleton, step.source
        place = skeleton.place(step.name)
        if place is None or place.key not in skeleton.parameters:
            return step._replace(finite=place is None and "scale" in step.name)
        owner = skeleton.owner(place.key)
        if tensor.dtype not in PLAIN_FLOATS or not self._is_in_reach(place.key):
            return step
        if isinstance(owner, Conv1D):
            self.obstacle = "its layers are Conv1D, and the engines quantize only linear ones"
            return step
        is_experts = skeleton.parameters[place.key].ndim == 3 and not isinstance(owner, torch.nn.modules.conv._ConvNd)
        if is_experts and len(tensor.shape) == 3 and re.search(r"expert|moe", place.key):
            pieces = self._split(step, owner)
            if not pieces:
                self.obstacle = f"{step.name} holds experts in a fused layout that cannot be taken apart"
            return step._replace(pieces=pieces)
        is_matrix = len(tensor.shape) == 2 and tensor.size > 0 and step.name.endswith(".weight")
        return step._replace(quantizable=is_matrix and (is_experts or isinstance(owner, torch.nn.Linear)))

    def left_alone(self, steps: list[Step]) -> list[str]:
        skeleton = self._skeleton
        quantized = {skeleton.key(step.name) for step in steps if step.quantizable}
        names = {
            name
            for name, module in skeleton.modules.items()
            if isinstance(module, torch.nn.Linear) and f"{name}.weight" not in quantized
        }
        # vLLM goes by the checkpoint's names, and has a linear layer for a router where transformers has none.
        for step in steps:
            if len(step.source.shape) == 2 and step.name.endswith(".weight") and not step.quantizable:
                key = skeleton.key(step.name)
                if key is None or not isinstance(skeleton.owner(key), torch.nn.Embedding):
                    names.add(step.name.removesuffix(".weight"))
        return sorted(names | {"lm_head"})

    def _reaches(self, key: str) -> bool:
        path = key.rpartition(".")[0]
        # The engines' kernels for state-space and linear-attention mixers take plain weights.
        in_mixer = hasattr(self._skeleton.owner(path), "conv1d")
        outside = id(self._skeleton.owner(key)) not in self._body or key == self._skeleton.head
        return not (outside or in_mixer or _ROUTER.search(path) or _TOWER.search(path))

    def _split(self, step: Step, owner: Any) -> tuple[Step, ...]:
        """One matrix for each expert and projection, as llmcompressor names them, if loading puts them back."""
        path, _, leaf = step.name.removesuffix(".weight").rpartition(".")
        parts = _FUSED.get(leaf, ())
        if not parts or getattr(owner, "is_transposed", True):
            return ()
        if self._skeleton.key(f"{path}.0.{parts[0]}.weight") != self._skeleton.key(step.name):
            return ()
        experts, rows, columns = step.source.shape
        matrix = step.source._replace(shape=(rows // len(parts), columns))
        names = [f"{path}.{expert}.{part}.weight" for expert in range(experts) for part in parts]
        return tuple(
            Step(
                matrix._replace(start=matrix.start + number * matrix.size),
                name,
                quantizable=True,
                delta=step.delta and step.delta._replace(first_row=number * matrix.shape[0]),
            )
            for number, name in enumerate(names)
        )


def summarize(steps: Iterable[Step]) -> list[Matrices]:
    counts: Counter[tuple[Any, ...]] = Counter()
    examples: dict[tuple[Any, ...], str] = {}
    for step in (piece for whole in steps for piece in whole.pieces or [whole] if piece.quantizable):
        kind = (*step.source.shape, step.source.dtype, _split_of(step.name))
        counts[kind] += 1
        examples.setdefault(kind, step.name)
    return [
        Matrices(example=examples[kind], rows=kind[0], columns=kind[1], dtype=kind[2], split=kind[3], count=count)
        for kind, count in counts.items()
    ]


def _split_of(name: str) -> Literal["rows", "kv_rows", "columns", "none"]:
    leaf = name.split(".")[-2]
    if leaf in _ROW_PARALLEL and not name.endswith("intermediate.dense.weight"):
        return "columns"
    if leaf in ("q_a_proj", "kv_a_proj_with_mqa"):
        return "none"
    return "kv_rows" if leaf in ("k_proj", "v_proj") else "rows"
