"""Builds a prompt with a model's own template that fits the token limit. Each try is rendered and counted whole."""

import asyncio
from array import array
from bisect import bisect_right
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from modelyard.domain.chat.conversation import Conversation
from modelyard.inference.bisection import largest_fitting_async
from modelyard.inference.prompt import Prompt, too_long
from modelyard.inference.templates.rendering import failure
from modelyard.inference.templates.tokens import TemplateTokens, unmarked
from modelyard.inference.templates.truncation import History
from modelyard.inference.vocabulary import Vocabulary

# Below these sizes in characters, the work is faster than handing it to a thread.
_LITTLE_TO_TOKENIZE = 16_000
_LITTLE_TO_MARK = 64_000
# A first guess at the characters that are sure to fill the prompt. What lies beyond is neither rendered nor tokenized.
_CHARACTERS_A_TOKEN = 16
_SMALLEST_WINDOW = 64_000


class _Try(NamedTuple):
    text: str
    tokens: "array[int]"


@dataclass(frozen=True)
class TemplateBuilder:
    vocabulary: Vocabulary
    tokens: TemplateTokens
    render: Callable[[Conversation], Awaitable[str]]
    conversation: Conversation
    budget: int

    async def build(self, history: History, *, may_drop: bool) -> Prompt:
        history, first, length = await self._window(history)
        if len(first.tokens) <= self.budget:
            return Prompt(unmarked(first.text), first.tokens.tolist())
        if not may_drop:
            raise too_long(length, self.budget)
        density = len(first.tokens) / history.size
        best = await self._drop_spans(history, len(first.tokens), density) or await self._cut_texts(history, density)
        return Prompt(unmarked(best.text), best.tokens.tolist(), length - len(best.tokens))

    @cached_property
    def _needs_marks(self) -> bool:
        return self.tokens.needs_marks(self.conversation)

    async def _try(self, history: History) -> _Try:
        conversation = Conversation(history.turns, self.conversation.tools, self.conversation.template_kwargs)
        if self._needs_marks:
            is_small, mark = history.size + len(str(conversation.tools)) < _LITTLE_TO_MARK, self.tokens.marked
            conversation = mark(conversation) if is_small else await asyncio.to_thread(mark, conversation)
        text = await self.render(conversation)
        segments = self.tokens.segments(text)
        if len(text) < _LITTLE_TO_TOKENIZE or self.tokens.unknown(segments) < _LITTLE_TO_TOKENIZE:
            tokens = self.tokens.encode(segments)
        else:
            tokens = await asyncio.to_thread(self.tokens.encode, segments)
        if not tokens:
            raise failure("writes nothing for this chat.")
        return _Try(text, tokens)

    async def _window(self, history: History) -> tuple[History, _Try, int]:
        """The whole history or a part that overfills the prompt, its try, and the tokens of the whole by estimate."""
        size, width = history.size, max(_CHARACTERS_A_TOKEN * self.budget, _SMALLEST_WINDOW)
        while width < size:
            window = history.newest(history.spans_for(width, newest_first=True))
            window = window.cut(lambda text: text[:width], lambda text: text[-width:])  # noqa: B023
            if len((first := await self._try(window)).tokens) > self.budget:
                unseen = (size - window.size) * len(first.tokens) // len(unmarked(first.text))
                return window, first, len(first.tokens) + unseen
            width *= 4
        first = await self._try(history)
        return history, first, len(first.tokens)

    async def _largest(self, limit: int, guess: int, make: Callable[[int], History]) -> _Try | None:
        tries: dict[int, _Try] = {}

        async def fits(number: int) -> bool:
            if number not in tries:
                tries[number] = await self._try(make(number))
            return len(tries[number].tokens) <= self.budget

        number = await largest_fitting_async(limit, fits, guess)
        return tries[number] if await fits(number) else None

    async def _drop_spans(self, history: History, length: int, density: float) -> _Try | None:
        """`length` is that of the whole history, which does not fit. It and `density` only guide the search."""
        if not history.spans:
            return None
        too_many = history.spans_for((length - self.budget) / density, newest_first=False)
        return await self._largest(len(history.spans) - 1, len(history.spans) - too_many, history.newest)

    async def _cut_texts(self, history: History, density: float) -> _Try:
        """For when the head and the newest exchange are too long by themselves."""
        least = history.newest(0)
        starts = cache(self.vocabulary.token_starts)
        texts = [text for turn in least.turns for text in (turn["content"], turn.get("reasoning_content", ""))]
        longest = max(await asyncio.to_thread(lambda: [len(starts(text)) for text in texts]), default=0)

        def start_of(text: str, count: int) -> str:
            return text[: starts(text)[count]] if count < len(starts(text)) else text

        def end_of(text: str, count: int) -> str:
            return text[starts(text)[-count] :] if count < len(starts(text)) else text

        # The head takes at most half, if that leaves room for the newest exchange.
        head = sorted(len(starts(turn["content"])) for turn in least.turns[: least.head])
        half = self.budget // 2 if len(least.turns) > least.head else self.budget
        share = bisect_right(range(half + 1), half, key=lambda most: sum(min(one, most) for one in head)) - 1
        if head and share < head[-1]:
            shorter = history.cut(lambda text: start_of(text, share), lambda text: text)
            if len((whole := await self._try(shorter)).tokens) <= self.budget:
                return whole
            if best := await self._drop_spans(shorter, len(whole.tokens), density):
                return best

        def cut(extra: int) -> History:
            return least.cut(lambda text: start_of(text, min(extra + 1, share)), lambda text: end_of(text, extra + 1))

        frame = len((await self._try(cut(0))).tokens)
        if frame <= self.budget:
            guess = self.budget - frame - sum(min(one, share) for one in head)
            if best := await self._largest(min(longest, self.budget), guess, cut):
                return best
        hint = (
            "The template, the tools and the tool calls need that many. Send fewer tools, or raise `max_input_tokens`."
        )
        raise too_long(frame, self.budget, hint)
