"""The fast decoder: one forward pass advances every request, and a request's candidates share its prompt's KV cache.

The model sees the new tokens of all requests as one sequence, each token with its own position. Only attention mixes
tokens, and there ours replaces transformers'. A request keeps its keys and values in one buffer a layer, in order of
arrival, and a mask shows a token the prompt and what its own candidate wrote.
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from modelyard_engine.decoding.decoders import (
    PREFILL_CHUNK,
    READ_CHUNK,
    Feed,
    Size,
    last_logits_only,
    positions_depend_on_length,
)
from modelyard_engine.model.loading import Model

_NAME = "modelyard_shared"
_PROMPT = -1
_FEW_TOKENS = 64


class UnsuitedError(Exception):
    """The model does something that this decoder would get wrong."""


class _Cache:
    def __init__(self, size: Size, device: torch.device) -> None:
        self.capacity = _slots(size)
        self.length = 0
        self.next_position = 0
        self.owners = torch.empty(self.capacity, dtype=torch.long, device=device)
        self.positions = torch.empty_like(self.owners)
        self.layers: list[tuple[torch.Tensor, torch.Tensor]] = []


class _Segment:
    """One request's tokens in one forward pass."""

    def __init__(self, cache: _Cache, tokens: list[int], owners: list[int], positions: list[int]) -> None:
        self.cache, self.tokens, self.positions = cache, tokens, positions
        self._new = slice(cache.length, cache.length + len(tokens))
        self._masks: dict[tuple[int | None, int], torch.Tensor] = {}
        cache.owners[self._new] = cache.owners.new_tensor(owners)
        cache.positions[self._new] = cache.positions.new_tensor(positions)
        cache.length = self._new.stop
        cache.next_position = positions[-1] + 1

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, scale: Any
    ) -> torch.Tensor:
        cache = self.cache
        if layer == len(cache.layers):
            cache.layers.append((_buffer(key, cache.capacity), _buffer(value, cache.capacity)))
        keys, values = cache.layers[layer]
        keys[:, :, self._new] = key
        values[:, :, self._new] = value
        keys, values = keys[:, :, : cache.length], values[:, :, : cache.length]
        _, heads, count, width = query.shape
        if count > _FEW_TOKENS:
            mask = self._mask(window, 1, query.dtype)
            return scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True)
        # The heads that share a key become rows of one head, so that the cache is read once.
        group = heads // key.shape[1]
        rows = query.reshape(1, -1, group * count, width)
        mixed = scaled_dot_product_attention(rows, keys, values, self._mask(window, group, query.dtype), scale=scale)
        return mixed.reshape(1, heads, count, -1)

    def _mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> torch.Tensor:
        if (window, repeats) not in self._masks:
            owners, positions = self.cache.owners[: self._new.stop], self.cache.positions[: self._new.stop]
            age = positions[self._new, None] - positions
            hidden = (age < 0) | ((owners != _PROMPT) & (owners != owners[self._new, None]))
            if window:
                hidden |= age >= window
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window, repeats] = mask.repeat(repeats, 1)
        return self._masks[window, repeats]


class _Pass:
    """One forward pass. Layers are told apart by the order of their calls."""

    def __init__(self, segments: list[_Segment], config: Any) -> None:
        self.segments = segments
        self.layer = 0
        self._config = config

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        if self.segments[0].cache.length == len(self.segments[0].tokens):
            self._check(options)
        window, scale = options.get("sliding_window"), options.get("scaling")
        if len(self.segments) == 1:
            mixed = self.segments[0].attend(self.layer, query, key, value, window, scale)
        else:
            counts = [len(segment.tokens) for segment in self.segments]
            parts = zip(
                self.segments, *(torch.split(whole, counts, dim=2) for whole in (query, key, value)), strict=True
            )
            mixed = torch.cat([segment.attend(self.layer, q, k, v, window, scale) for segment, q, k, v in parts], dim=2)
        self.layer += 1
        return mixed.transpose(1, 2).contiguous()

    def _check(self, options: dict[str, Any]) -> None:
        """Refuse features that the short decoder check would miss, because they matter only in a long text."""
        for name, option in options.items():
            if (isinstance(option, torch.Tensor) and name != "position_ids") or (name == "softcap" and option):
                raise UnsuitedError(f"its attention takes {name}")
        kinds = getattr(self._config, "layer_types", None)
        slides = kinds[self.layer] == "sliding_attention" if kinds else getattr(self._config, "sliding_window", None)
        if bool(slides) != bool(options.get("sliding_window")):
            raise UnsuitedError("its sliding window is only in its mask")


_current: ContextVar[_Pass] = ContextVar("pass")


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    return _current.get().attend(query, key, value, options | {"attention_mask": attention_mask}), None


AttentionInterface.register(_NAME, _attention)


class SharedDecoder:
    description = "shared prompts, one batch for all requests"
    mixes_requests = True

    def __init__(self, model: Model, context_length: int) -> None:
        self._model = model
        self._device = model.device
        self._config = model.config.get_text_config()
        self._last_only = last_logits_only(model)
        _check_config(self._config, context_length)
        # Not `set_attn_implementation`, which inspects the model's source and silently skips some models.
        self._former = self._config._attn_implementation
        self._config._attn_implementation = _NAME
        try:
            cache, _ = self.prefill([0], Size(1, 1, 1))
        except Exception:
            self.release()
            raise
        self._token_bytes = sum(keys.nbytes + values.nbytes for keys, values in cache.layers) // cache.capacity

    def release(self) -> None:
        """Restore the model's original attention."""
        self._config._attn_implementation = self._former

    def footprint(self, size: Size) -> int:
        return self._token_bytes * _slots(size)

    def prefill(self, prompt: list[int], size: Size) -> tuple[_Cache, torch.Tensor]:
        cache = _Cache(size, self._device)
        for segment in _prompt_segments(cache, prompt, PREFILL_CHUNK):
            logits = self._forward([segment], **self._last_only)
        return cache, logits[-1:]

    def read(self, tokens: list[int]) -> Iterator[torch.Tensor]:
        cache = _Cache(Size(len(tokens), 1, 1), self._device)
        return (self._forward([segment]) for segment in _prompt_segments(cache, tokens, READ_CHUNK))

    def step(self, feeds: Sequence[Feed[_Cache]]) -> list[torch.Tensor]:
        segments = [
            _Segment(feed.state, feed.tokens, feed.candidates, [feed.state.next_position] * len(feed.tokens))
            for feed in feeds
        ]
        return list(torch.split(self._forward(segments), [len(feed.tokens) for feed in feeds]))

    def _forward(self, segments: list[_Segment], **options: int) -> torch.Tensor:
        tokens = torch.tensor([[token for segment in segments for token in segment.tokens]], device=self._device)
        positions = tokens.new_tensor([[position for segment in segments for position in segment.positions]])
        current = _Pass(segments, self._config)
        mark = _current.set(current)
        try:
            output = self._model(input_ids=tokens, position_ids=positions, use_cache=False, **options)
        finally:
            _current.reset(mark)
        if current.layer < self._config.num_hidden_layers:
            raise UnsuitedError("some of its layers do not use transformers' attention interface")
        logits: torch.Tensor = output.logits[0]
        return logits


def _prompt_segments(cache: _Cache, prompt: list[int], chunk: int) -> Iterator[_Segment]:
    for start in range(0, len(prompt), chunk):
        tokens = prompt[start : start + chunk]
        yield _Segment(cache, tokens, [_PROMPT] * len(tokens), list(range(start, start + len(tokens))))


def _check_config(config: Any, context_length: int) -> None:
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise UnsuitedError(f"it has layers of the type {min(others)}")
    if positions_depend_on_length(config, context_length):
        raise UnsuitedError("its position encoding changes with the length of the text")


def _slots(size: Size) -> int:
    """A candidate's last token is never fed back."""
    return size.prompt + size.candidates * (size.max_tokens - 1)


def _buffer(like: torch.Tensor, capacity: int) -> torch.Tensor:
    return like.new_empty(1, like.shape[1], capacity, like.shape[3])
