"""Plans the merge of an adapter: which of the base's tensors it replaces, and which it adds to."""

import math
from collections import defaultdict
from typing import NamedTuple

from transformers import core_model_loading as loading

from modelyard.errors import SubmissionError
from modelyard_uploader.findings import DTYPE_BITS, Correction, Delta, Step, Tensor
from modelyard_uploader.inspection import lora_vocabulary
from modelyard_uploader.inspection.adapter import Lora, unsupported
from modelyard_uploader.inspection.headers import Header
from modelyard_uploader.inspection.lora_deltas import deltas_of
from modelyard_uploader.inspection.lora_vocabulary import Stored
from modelyard_uploader.inspection.shapes import Skeleton
from modelyard_uploader.planning.attachment import mismatch


class Merge(NamedTuple):
    steps: list[list[Step]]
    """For each of the base's files, and then for the adapter's own."""
    unties: bool = False
    correction: Correction | None = None


class _Part(NamedTuple):
    """A tensor of the base's files, and where it lies in a tensor of the adapter's model."""

    name: str
    shape: tuple[int, ...]
    first_row: int = 0
    is_transposed: bool = False


def plan(lora: Lora, skeleton: Skeleton, base: list[list[Step]], headers: list[Header]) -> Merge:
    deltas = deltas_of(lora, skeleton)
    whole = {skeleton.full_name(name): tensor for name, tensor in lora.whole.items()}
    by_key = {skeleton.key(step.name): Stored(file, step) for file, steps in enumerate(base) for step in steps}
    if skeleton.embedding is None or skeleton.embedding not in by_key:
        # The check of the shapes says what the base lacks.
        return Merge([*base, []])
    vocabulary = lora_vocabulary.plan(lora, skeleton, deltas, by_key, headers)
    settled = {skeleton.embedding, skeleton.head or ""}

    layout = _Layout(skeleton, base)
    own = [
        step
        for name, tensor in whole.items()
        if skeleton.key(name) not in settled
        for step in _replacements(layout, name, tensor)
    ]
    replaced = {step.name for step in own}
    files = [
        [step for step in steps if step.name not in replaced and skeleton.key(step.name) not in settled]
        for steps in base
    ] + [own]

    layout = _Layout(skeleton, files)
    added = {
        part.name: _for_part(delta, part)
        for name, delta in deltas.items()
        if skeleton.key(name) not in settled
        for part in layout.parts(name, delta.shape)
    }
    files = [[step._replace(delta=added.get(step.name)) for step in steps] for steps in files]
    correction = vocabulary.correction
    for steps in files[:-1]:
        for number, step in enumerate(steps):
            if _is_head_bias(skeleton, step.name):
                steps[number] = _head_bias(skeleton, step, is_dropped=vocabulary.drops_bias)
                correction = Correction() if vocabulary.drops_bias else correction
    for file, step in vocabulary.steps:
        _require_fit(step)
        files[file].append(step)
    return Merge(_in_reading_order(files, headers), vocabulary.unties, correction)


class _Layout:
    """A checkpoint may hold one of the model's parameters as many tensors, as it does for experts."""

    def __init__(self, skeleton: Skeleton, files: list[list[Step]]) -> None:
        self.skeleton = skeleton
        self._tensors: dict[str | None, dict[str, tuple[int, ...]]] = defaultdict(dict)
        for step in (step for steps in files for step in steps):
            self._tensors[skeleton.key(step.name)][step.name] = step.source.shape

    def has(self, name: str) -> bool:
        return self.skeleton.key(name) in self._tensors

    def parts(self, name: str, shape: tuple[int, ...]) -> list[_Part]:
        skeleton, key = self.skeleton, self.skeleton.key(name) or ""
        if not (stored := self._tensors.get(key)):
            raise mismatch(f"it changes {name}, which the base does not have")
        first = next(iter(stored))
        rule = skeleton.converter(first)
        if skeleton.converter(name) and name not in skeleton.state:
            # An older transformers had the checkpoint's tensors as layers of their own.
            if name not in stored:
                raise mismatch(f"it changes {name}, which the base does not have") if rule else _other_layout(name)
            _require_shape(name, shape, stored[name])
            return [_Part(name, shape)]
        _require_shape(name, shape, tuple(skeleton.state[key].shape))
        if rule is None:
            return [_Part(first, shape)]
        match rule.operations:
            case [loading.MergeModulelist(dim=0)] | [loading.MergeModulelist(dim=0), loading.Concatenate(dim=1)]:
                return self._stacked(stored, rule.source_patterns)
            case [loading.Transpose(dim0=1, dim1=2, check_dims=check_dims)]:
                return [_Part(first, stored[first], is_transposed=not check_dims or stored[first] != shape)]
        raise _other_layout(name)

    def _stacked(self, stored: dict[str, tuple[int, ...]], patterns: list[str]) -> list[_Part]:
        """Expert after expert, and within each one projection after the other."""
        names = sorted(stored, key=loading.dot_natural_key)
        places = {name: place.converter for name in names if (place := self.skeleton.place(name))}
        projections = [[name for name in names if places[name] == pattern] for pattern in patterns]
        parts, row = [], 0
        for name in (name for expert in zip(*projections, strict=False) for name in expert):
            parts.append(_Part(name, stored[name], row))
            row += math.prod(stored[name][:-1])
        return parts


def _replacements(layout: _Layout, name: str, tensor: Tensor) -> list[Step]:
    """Under the base's names, which engines are known to load. Each is found by name in the fetched copy."""
    if layout.skeleton.place(name) is None:
        raise mismatch(f"it has {tensor.name}, which the base model does not have")
    if not layout.has(name):
        return [Step(tensor._replace(start=0), name)]
    steps = []
    for part in layout.parts(name, tensor.shape):
        if part.is_transposed:
            raise _other_layout(name)
        start = part.first_row * math.prod(tensor.shape[-1:]) * DTYPE_BITS[tensor.dtype] // 8
        steps.append(Step(tensor._replace(shape=part.shape, start=start), part.name))
    return steps


def _for_part(delta: Delta, part: _Part) -> Delta:
    return delta._replace(first_row=part.first_row, transposed=delta.transposed != part.is_transposed)


def _is_head_bias(skeleton: Skeleton, name: str) -> bool:
    return skeleton.head is not None and skeleton.key(name) == skeleton.head.removesuffix("weight") + "bias"


def _head_bias(skeleton: Skeleton, step: Step, *, is_dropped: bool) -> Step:
    rows = len(skeleton.state[skeleton.key(step.name) or ""])
    if is_dropped:
        return step._replace(source=step.source._replace(shape=(rows,)), held=0)
    return lora_vocabulary.resized(step, rows)


def _in_reading_order(files: list[list[Step]], headers: list[Header]) -> list[list[Step]]:
    """A shard is read once, from its start to its end."""
    orders = [{tensor.name: number for number, tensor in enumerate(header.tensors)} for header in headers]
    return [sorted(steps, key=lambda step: order[step.source.name]) for steps, order in zip(files, orders, strict=True)]


def _require_fit(step: Step) -> None:
    shape = step.source.shape
    if step.delta:
        _require_shape(step.name, step.delta.shape, shape)
    if step.tokens and (step.tokens.shape != (len(step.tokens.indices), *shape[1:]) or len(shape) != 2):
        ids = f"{len(step.tokens.indices)} ids in trainable_token_indices"
        raise mismatch(f"its trained tokens are {list(step.tokens.shape)} for {ids}, and {step.name} is {list(shape)}")
    if step.tokens and max(step.tokens.indices) >= shape[0]:
        raise mismatch(f"it trains the token {max(step.tokens.indices)}, but {step.name} has {shape[0]} rows")


def _require_shape(name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise mismatch(f"it makes {name} {list(shape)}, but the base has {list(wanted)}")


def _other_layout(name: str) -> SubmissionError:
    return unsupported(f"it changes {name}, which the base's files hold in another layout")
