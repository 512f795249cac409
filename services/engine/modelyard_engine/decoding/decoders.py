"""A decoder turns tokens into the next token's logits. These two leave attention to transformers, for any model."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from modelyard_engine.model.loading import Model

State = TypeVar("State")

PREFILL_CHUNK = 512
"""Bounds the activations of a long prompt."""
READ_CHUNK = 128
"""The chunk is smaller when every token needs its row of logits."""


@dataclass(frozen=True)
class Feed(Generic[State]):
    """The input of one step: the newest token of each unfinished candidate of a request."""

    state: State
    candidates: list[int]
    tokens: list[int]


class Size(NamedTuple):
    prompt: int
    candidates: int
    max_tokens: int


class Decoder(Protocol[State]):
    description: str
    mixes_requests: bool
    """Whether a step is one forward pass, with a row for each token of each feed in order."""

    def footprint(self, size: Size) -> int:
        """The most bytes that such a request's state will take."""

    def prefill(self, prompt: list[int], size: Size) -> tuple[State, torch.Tensor]:
        """The state, and one row of logits that holds for every candidate."""

    def step(self, feeds: Sequence[Feed[State]]) -> list[torch.Tensor]:
        """For each feed, a row of logits per candidate."""

    def read(self, tokens: list[int]) -> Iterator[torch.Tensor]:
        """A row of logits for each token, in parts of at most `READ_CHUNK` rows."""


def last_logits_only(model: Model) -> dict[str, int]:
    return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}


def positions_depend_on_length(config: Any, context_length: int) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        # Past this length, these kinds rotate every token by the longest position in the batch.
        limit = parameters.get("original_max_position_embeddings") or getattr(config, "max_position_embeddings", 0)
        if parameters.get("rope_type") in ("dynamic", "longrope") and context_length > limit:
            return True
    return False


@dataclass
class _Rows:
    """One request, decoded as a separate batch."""

    tokens: torch.Tensor
    row_of: dict[int, int]
    cache: Any = None

    def extend(self, feed: "Feed[_Rows]") -> torch.Tensor | None:
        """Returns the old row of each new row, unless they are the same."""
        rows = [self.row_of[candidate] for candidate in feed.candidates]
        unchanged = rows == list(range(len(self.tokens)))
        order = self.tokens.new_tensor(rows)
        self.tokens = torch.cat([self.tokens[order], self.tokens.new_tensor(feed.tokens)[:, None]], dim=1)
        self.row_of = {candidate: row for row, candidate in enumerate(feed.candidates)}
        return None if unchanged else order


class _OwnBatch:
    mixes_requests = False

    def __init__(self, model: Model) -> None:
        self._model = model
        self._last_only = last_logits_only(model)
        config = model.config.get_text_config()
        # Keys and values of full width: the most that a layer keeps for a token.
        width = getattr(config, "hidden_size", 0)
        if heads := getattr(config, "num_attention_heads", None):
            width = width * (getattr(config, "num_key_value_heads", None) or heads) // heads
        self._token_bytes = int(2 * width * getattr(config, "num_hidden_layers", 1) * model.dtype.itemsize)

    def footprint(self, size: Size) -> int:
        return self._token_bytes * size.candidates * (size.prompt + size.max_tokens)

    def read(self, tokens: list[int]) -> Iterator[torch.Tensor]:
        """One pass finds the head's input for every token, and the head then takes that in parts.

        Many models scale or cap what their head returns, so each part replaces the head's input in a pass of one token.
        """
        ids, inputs = torch.tensor([tokens], device=self._model.device), list[torch.Tensor]()

        def hold_back(_: object, given: tuple[torch.Tensor, ...]) -> torch.Tensor:
            inputs.append(given[0])
            return given[0][:, -1:]

        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(hold_back) if head else nullcontext():
            logits = self._model(input_ids=ids, use_cache=False).logits[0]
        if not inputs:
            yield from logits.split(READ_CHUNK)
            return
        for part in torch.split(inputs[0], READ_CHUNK, dim=1):
            with head.register_forward_pre_hook(lambda *_, part=part: part):
                logits = self._model(input_ids=ids[:, :1], use_cache=False).logits[0]
            yield logits

    def _rows(self, prompt: list[int], size: Size) -> _Rows:
        return _Rows(torch.tensor([prompt], device=self._model.device), dict.fromkeys(range(size.candidates), 0))


class CacheDecoder(_OwnBatch):
    """The prompt is read once, and transformers' cache of it is copied for each candidate."""

    description = "transformers' cache, one batch for each request"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache_params" if "cache_params" in parameters else "past_key_values"
        self._takes_positions = "position_ids" in parameters
        self._advance(probe := self._rows([0], Size(1, 1, 1)), slice(0, 1))
        self._holds_only_attention = type(probe.cache) is DynamicCache and all(
            type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in probe.cache.layers
        )
        self._state_bytes = sum(
            state.nbytes
            for layer in getattr(probe.cache, "layers", ())
            for kind in ("conv_states", "recurrent_states")
            for state in getattr(layer, kind, {}).values()
            if state is not None
        )

    def footprint(self, size: Size) -> int:
        """Each candidate has a recurrent state of its own, however short it is."""
        return super().footprint(size) + self._state_bytes * size.candidates

    def prefill(self, prompt: list[int], size: Size) -> tuple[_Rows, torch.Tensor]:
        rows = self._rows(prompt, size)
        chunk = PREFILL_CHUNK if self._takes_parts(prompt) else len(prompt)
        for start in range(0, len(prompt), chunk):
            logits = self._advance(rows, slice(start, start + chunk), **self._last_only)
        return rows, logits[:, -1]

    def read(self, tokens: list[int]) -> Iterator[torch.Tensor]:
        if not self._takes_parts(tokens):
            return super().read(tokens)
        rows = self._rows(tokens, Size(len(tokens), 1, 1))
        starts = range(0, len(tokens), READ_CHUNK)
        return (self._advance(rows, slice(start, start + READ_CHUNK))[0] for start in starts)

    def step(self, feeds: Sequence[Feed[_Rows]]) -> list[torch.Tensor]:
        for feed in feeds:
            if (order := feed.state.extend(feed)) is not None:
                feed.state.cache.reorder_cache(order)
        return [self._advance(feed.state, slice(-1, None), **self._last_only)[:, -1] for feed in feeds]

    def _takes_parts(self, prompt: list[int]) -> bool:
        """Attention over a whole prompt can take gigabytes, but a recurrent state may resume by single tokens only."""
        config = self._model.config.get_text_config()
        return self._holds_only_attention and not positions_depend_on_length(config, len(prompt))

    def _advance(self, rows: _Rows, new: slice, **options: int) -> torch.Tensor:
        count, length = rows.tokens.shape
        inputs = {self._cache_name: rows.cache, **options}
        if self._takes_positions:
            inputs["position_ids"] = torch.arange(length, device=rows.tokens.device)[new].expand(count, -1)
        output = self._model(input_ids=rows.tokens[:, new], use_cache=True, **inputs)
        rows.cache = output[self._cache_name]
        logits: torch.Tensor = output.logits
        return logits


class PlainDecoder(_OwnBatch):
    """Reads the whole text again for every token: slow, and right for any model."""

    description = "no cache"

    def prefill(self, prompt: list[int], size: Size) -> tuple[_Rows, torch.Tensor]:
        rows = self._rows(prompt, size)
        return rows, self._advance(rows)

    def step(self, feeds: Sequence[Feed[_Rows]]) -> list[torch.Tensor]:
        for feed in feeds:
            feed.state.extend(feed)
        return [self._advance(feed.state) for feed in feeds]

    def _advance(self, rows: _Rows) -> torch.Tensor:
        outputs = (self._model(input_ids=row[None], use_cache=False, **self._last_only) for row in rows.tokens)
        return torch.cat([output.logits[:, -1].clone() for output in outputs])
