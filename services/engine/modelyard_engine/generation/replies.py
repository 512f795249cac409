"""One candidate's reply as it grows: its tokens, its text, and whether it has ended."""

import random
from collections.abc import Callable

from modelyard_engine.api import CompletionRequest
from modelyard_engine.generation.grammars import Constraint

Decode = Callable[[list[int]], str]

# What a tokenizer writes for a character whose bytes have not all arrived.
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8


class Reply:
    def __init__(
        self, index: int, request: CompletionRequest, stop_tokens: frozenset[int], decode: Decode, context: list[int]
    ) -> None:
        """`context` is the prompt without the tokens that `decode` skips."""
        self.index = index
        self.random = random.Random(None if request.seed is None else f"{request.seed}/{index}")
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.alternatives: list[dict[int, float]] = []
        self.offsets: list[int] = []
        self.text = ""
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.constraint: Constraint | None = None
        self.on_token: Callable[[], object] = lambda: None
        """Called on the model's thread."""
        self._request = request
        self._stop_tokens = stop_tokens
        self._decode = decode
        # A token's text depends on what precedes it: SentencePiece drops the space that opens a text.
        self._context = context[-_CONTEXT_TOKENS:]
        self._context_text = decode(self._context)
        self._pending: list[int] = []

    @property
    def settled_text(self) -> str:
        """The text that is safe to stream: without an ending that could be the start of a stopping word."""
        if self.finish_reason:
            return self.text
        starts = (word[:length] for word in self._request.stop for length in range(1, len(word)))
        return self.text[
            : len(self.text) - max((len(start) for start in starts if self.text.endswith(start)), default=0)
        ]

    def add(self, token: int, logprob: float, alternatives: dict[int, float]) -> None:
        self._add(token, logprob, alternatives)
        self.on_token()

    def _add(self, token: int, logprob: float, alternatives: dict[int, float]) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.alternatives.append(alternatives)
        self.offsets.append(known := len(self.text))
        if token in self._stop_tokens:
            self.finish_reason = "stop"
            self.stop_reason = token if token in self._request.stop_token_ids else None
            return
        self.text += self._text_of(token)
        starts = {word: self.text.find(word, max(known - len(word) + 1, 0)) for word in self._request.stop}
        if found := [word for word, start in starts.items() if start >= 0]:
            first = min(found, key=lambda word: starts[word] + len(word))
            self.text, self.finish_reason, self.stop_reason = self.text[: starts[first]], "stop", first
        elif len(self.tokens) == self._request.max_tokens:
            self.finish_reason = "length"

    def _text_of(self, token: int) -> str:
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        if len(text) <= len(self._context_text) or text.endswith(_UNFINISHED):
            return ""
        # The context's own text changes if it ended, or began, inside a character.
        new = text[len(self._context_text) :] if text.startswith(self._context_text) else self._decode(self._pending)
        self._context, self._pending = self._pending, []
        self._context_text = self._decode(self._context)
        return new
