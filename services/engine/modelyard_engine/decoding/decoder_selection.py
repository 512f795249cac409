"""Picks the fastest decoder that gives this model's own logits, by trying each on a few tokens.

transformers has hundreds of architectures and gains more every month; a list of the suitable ones would go stale.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch

from modelyard_engine.decoding.decoders import CacheDecoder, Decoder, Feed, PlainDecoder, Size
from modelyard_engine.decoding.shared_attention import SharedDecoder, UnsuitedError
from modelyard_engine.model.loading import Model
from modelyard_engine.model.weights import CheckpointError

log = logging.getLogger(__name__)

# Relative to the spread of the logits. Rounding stays well below these, and a token in the wrong place well above.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


class DecoderCheck:
    """Compares a decoder with the plain one on two concurrent requests. One has two candidates, and one ends early."""

    def __init__(self, model: Model) -> None:
        self._dtype = model.dtype
        # Away from the ends of the vocabulary, where the special tokens are.
        first = model.get_input_embeddings().weight.shape[0] // 4
        self._tokens = [first + offset for offset in range(13)]
        self._expected = self._run(PlainDecoder(model))
        if not self._expected.isfinite().all():
            raise CheckpointError("the model's output is not finite, so its weights hold NaN or overflow")

    def mismatch(self, decoder: Decoder[Any]) -> str | None:
        try:
            logits = self._run(decoder)
        except Exception as error:
            return _reason(error)
        spread = self._expected.std(dim=-1)
        distances = (logits - self._expected).std(dim=-1) / spread.clamp(min=1e-6)
        # In 16 bits, rounding alone can send a token to another expert, and so spoil one row.
        distance = float(distances.max() if self._dtype == torch.float32 else distances.median())
        return None if distance <= _TOLERANCE[self._dtype] else f"its logits are off by {distance:.1%}"

    def _run(self, decoder: Decoder[Any]) -> torch.Tensor:
        tokens = self._tokens
        first, first_logits = decoder.prefill(tokens[:5], Size(5, 2, 3))
        second, second_logits = decoder.prefill(tokens[5:8], Size(3, 1, 3))
        logits = [first_logits, second_logits]
        logits += decoder.step([Feed(first, [0, 1], tokens[8:10]), Feed(second, [0], tokens[10:11])])
        logits += decoder.step([Feed(first, [1], tokens[11:12]), Feed(second, [0], tokens[12:13])])
        return torch.cat(logits).float()


def choose_decoder(model: Model, context_length: int, check: DecoderCheck) -> Decoder[Any] | None:
    """The fastest decoder that passes the check. None if the model's logits have changed since the check was made."""
    makers: dict[str, Callable[[], Decoder[Any]]] = {
        SharedDecoder.description: lambda: SharedDecoder(model, context_length),
        CacheDecoder.description: lambda: CacheDecoder(model),
        PlainDecoder.description: lambda: PlainDecoder(model),
    }
    for description, make in makers.items():
        try:
            decoder = make()
        except Exception as error:
            reason: str | None = _reason(error)
        else:
            if (reason := check.mismatch(decoder)) is None:
                return decoder
            if isinstance(decoder, SharedDecoder):
                decoder.release()
        log.info("Not decoding with %s: %s", description, reason)
    return None


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())[:200]
    return text if isinstance(error, UnsuitedError) else f"{type(error).__name__}: {text}"
