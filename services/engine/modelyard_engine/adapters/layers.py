"""Adds `B @ A @ x` to a linear layer's output, with another adapter's A and B for each group of rows.

A layer stacks the factors of all slots, so two batched products serve every adapter in a step.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from modelyard_engine.decoding.decoders import Decoder, Size
from modelyard_engine.model.loading import Model
from modelyard_engine.model.packing import PackedLinear

_WRAPPERS = re.compile(r"^((model|language_model)\.)+")


class Batch(NamedTuple):
    """Which rows of a forward pass get which slot. The rows are sorted by slot, and those of the base come last."""

    slots: slice
    rows: int | None = None
    """How many rows have an adapter. None if the whole pass has one adapter."""
    padded: torch.Tensor | None = None
    """If the slots have unequal numbers of rows, the rows to take so that each has as many as the fullest."""
    kept: torch.Tensor | None = None
    """The places in `padded` that are not padding."""

    @classmethod
    def of(cls, slots: Sequence[int], has_base: bool, device: torch.device) -> "Batch":
        """`slots` has the slot of each row that has an adapter."""
        span = range(slots[0], slots[-1] + 1)
        if len(span) == 1 and not has_base:
            return cls(slice(span.start, span.stop))
        counts = [slots.count(slot) for slot in span]
        if (most := max(counts)) == min(counts):
            return cls(slice(span.start, span.stop), len(slots))
        kept = torch.tensor([most * place + row for place, count in enumerate(counts) for row in range(count)])
        padded = kept.new_zeros(most * len(span)).index_copy_(0, kept, torch.arange(len(slots)))
        return cls(slice(span.start, span.stop), len(slots), padded.to(device), kept.to(device))


class Current:
    """The batch of the forward pass in progress. None for the base alone."""

    batch: Batch | None = None


class LoraLayer:
    def __init__(self, linear: Any, model: Model, slots: int, current: Current) -> None:
        shape = linear.shape if isinstance(linear, PackedLinear) else tuple(linear.weight.shape)
        self.shape = shape[::-1] if isinstance(linear, Conv1D) else shape
        """Outputs and inputs."""
        # On a CPU, small products are much slower in bfloat16.
        self.dtype: torch.dtype = torch.float32 if model.device.type == "cpu" else model.dtype
        self._linear, self._plain, self._current = linear, linear.forward, current
        self._ranks = [0] * slots
        self._a = torch.zeros(slots, 0, self.shape[1], dtype=self.dtype, device=model.device)
        self._b = self._a.new_zeros(slots, 0, self.shape[0])
        self._views: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor] | None] = {}

    @property
    def nbytes(self) -> int:
        return self._a.nbytes + self._b.nbytes

    def put(self, slot: int, factors: tuple[torch.Tensor, torch.Tensor] | None) -> None:
        """The stacks are as wide as the highest rank that they hold, and lower ranks are padded with zeros."""
        rank = len(factors[0]) if factors else 0
        if not rank and not self._ranks[slot]:
            return
        self._views.clear()
        widest = max([rank, *self._ranks[:slot], *self._ranks[slot + 1 :]])
        if more := widest - self._a.shape[1]:
            self._a, self._b = (torch.nn.functional.pad(stack, (0, 0, 0, more)) for stack in (self._a, self._b))
        self._ranks[slot] = rank
        self._a[slot, rank:] = self._b[slot, rank:] = 0
        if factors:
            self._a[slot, :rank], self._b[slot, :rank] = factors[0], factors[1].t()
        # Not a hook, which would slow every call. A layer without adapters runs none of this code.
        self._linear.forward = self._forward if widest else self._plain

    def _forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self._plain(inputs)
        batch = self._current.batch
        if batch is None or (factors := self._factors(batch.slots)) is None:
            return outputs
        a, b = factors
        count, (width_out, width_in) = a.shape[0], self.shape
        outputs = changed = outputs.contiguous()
        if batch.rows is not None and batch.rows * width_in != inputs.numel():
            inputs, changed = inputs.reshape(-1, width_in)[: batch.rows], outputs.view(-1, width_out)[: batch.rows]
        if batch.padded is not None:
            inputs = inputs.reshape(-1, width_in).index_select(0, batch.padded)
        narrow = torch.bmm(inputs.to(self.dtype).reshape(count, -1, width_in), a)
        if batch.kept is not None:
            changed.view(-1, width_out).add_(torch.bmm(narrow, b).view(-1, width_out).index_select(0, batch.kept))
        elif changed.dtype == self.dtype:
            changed.view(count, -1, width_out).baddbmm_(narrow, b)
        else:
            changed.view(count, -1, width_out).add_(torch.bmm(narrow, b))
        return outputs

    def _factors(self, slots: slice) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Remembered, because slicing a tensor takes about as long as these small products."""
        key = (slots.start, slots.stop)
        if key not in self._views:
            rank = max(self._ranks[slots])
            self._views[key] = (self._a[slots, :rank].mT, self._b[slots, :rank]) if rank else None
        return self._views[key]


def short_name(name: str) -> str:
    """The text model has other prefixes inside a multimodal model, and in other versions of transformers."""
    return _WRAPPERS.sub("", name)


def adaptable_layers(model: Model, decoder: Decoder[Any]) -> dict[str, torch.nn.Module]:
    """By short name. Without the head, which may be the embedding too, and experts, which see only some tokens."""
    head = model.get_output_embeddings()
    layers = {
        short_name(name): module
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D, PackedLinear) and module is not head and ".experts." not in name
    }
    unsuited = _without_a_row_per_token(layers.values(), decoder) if decoder.mixes_requests else set()
    return {name: layer for name, layer in layers.items() if layer not in unsuited}


@torch.no_grad()
def _without_a_row_per_token(layers: Iterable[torch.nn.Module], decoder: Decoder[Any]) -> set[torch.nn.Module]:
    """In such a layer, nothing says which request a row belongs to."""
    tokens, found = [0, 0, 0], set()

    def note(layer: torch.nn.Module, _: object, outputs: torch.Tensor) -> None:
        if outputs.shape[:-1].numel() != len(tokens):
            found.add(layer)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        decoder.prefill(tokens, Size(len(tokens), 1, 1))
    return found
