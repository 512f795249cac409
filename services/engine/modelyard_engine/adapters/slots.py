"""The adapters that are in memory. A new one takes the slot of the one that has gone unused for longest."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from modelyard_engine.adapters.files import Adapter
from modelyard_engine.adapters.layers import Batch, Current, LoraLayer, adaptable_layers
from modelyard_engine.decoding.decoders import Decoder, Feed
from modelyard_engine.model.loading import Model


class Slots:
    """Used only on the thread that runs the model. Where an adapter is expected, None stands for the base."""

    def __init__(self, model: Model, decoder: Decoder[Any], count: int, max_rank: int) -> None:
        self.count = count
        self._max_rank = max_rank
        self._device = model.device
        self._current = Current()
        layers = adaptable_layers(model, decoder)
        self._layers = {name: LoraLayer(linear, model, count, self._current) for name, linear in layers.items()}
        self._slot_of: dict[Adapter, int] = {}
        """The least recently used comes first."""

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._layers.values())

    def open(self, folder: Path) -> Adapter:
        return Adapter(folder, self._layers, self._max_rank)

    def bring(self, adapter: Adapter | None, in_use: Collection[Adapter | None]) -> None:
        """Give the adapter a slot. The caller sees to it that fewer than `count` others are in use."""
        if adapter is None or adapter in self._slot_of:
            return
        factors = adapter.read()
        if len(self._slot_of) == self.count:
            del self._slot_of[next(held for held in self._slot_of if held not in in_use)]
        slot = min(set(range(self.count)) - set(self._slot_of.values()))
        for layer in self._layers.values():
            layer.put(slot, factors.get(layer))
        self._slot_of[adapter] = slot

    def drop(self, adapter: Adapter) -> None:
        if (slot := self._slot_of.pop(adapter, None)) is not None:
            for layer in self._layers.values():
                layer.put(slot, None)

    @contextmanager
    def applying(self, adapters: Sequence[Adapter | None]) -> Iterator[None]:
        """For forward passes with these adapters' rows in the order of their slots, or with one adapter throughout."""
        for adapter in filter(None, dict.fromkeys(adapters)):
            self._slot_of[adapter] = self._slot_of.pop(adapter)
        if slots := [self._slot_of[adapter] for adapter in adapters if adapter]:
            self._current.batch = Batch.of(slots, len(slots) < len(adapters), self._device)
        try:
            yield
        finally:
            self._current.batch = None

    def step(
        self, decoder: Decoder[Any], feeds: Sequence[Feed[Any]], adapters: Sequence[Adapter | None]
    ) -> list[torch.Tensor]:
        """The decoder's step, with each feed's adapter."""
        if not any(adapters):
            return decoder.step(feeds)
        slots = [self._slot_of[adapter] if adapter else self.count for adapter in adapters]
        order = sorted(range(len(feeds)), key=slots.__getitem__)
        logits: dict[int, torch.Tensor] = {}
        for members in [order] if decoder.mixes_requests else [[number] for number in order]:
            with self.applying([adapters[number] for number in members for _ in feeds[number].tokens]):
                logits.update(zip(members, decoder.step([feeds[number] for number in members]), strict=True))
        return [logits[number] for number in range(len(feeds))]
