"""Builds a prompt that fits the token limit: memory, prompt, history and the response template, in that order."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from modelyard.domain.chat.formatter import Formatter, escape_template
from modelyard.domain.chat.messages import Chat
from modelyard.errors import SubmissionError
from modelyard.inference.bisection import largest_fitting
from modelyard.inference.clipping import clipped
from modelyard.inference.vocabulary import Form, Piece, Section, Vocabulary, text_of


class Prompt(NamedTuple):
    text: str
    tokens: list[int]
    dropped: int = 0
    """How many tokens of the chat did not fit."""
    stop_tokens: Sequence[int] = ()
    """The tokens that end a reply, besides those that the engine knows from the checkpoint."""


def too_long(length: int, limit: int, hint: str = "Send less, or ask for `overflow: truncate`.") -> SubmissionError:
    return SubmissionError("context_length_exceeded", f"The prompt has {length} tokens, and {limit} fit.", hint)


@dataclass(frozen=True)
class PromptBuilder:
    vocabulary: Vocabulary
    formatter: Formatter
    budget: int
    preamble: str | None = None
    closed: bool = False
    """A scorer's input ends with the tokenizer's closing tokens; a prompt to be continued does not."""

    def build(self, chat: Chat) -> Prompt:
        window = clipped(chat, self.vocabulary, self.budget)
        unseen, chat = 0 if window is chat else chat.size - window.size, window
        # A scorer reads a finished conversation, with no turn opened for it.
        response = self._form("" if self.closed else self.formatter.response_template, chat), ""
        head, turns = self._head(chat, chat.memory, chat.prompt), self._turns(chat)
        sections = [*head, *turns, response]
        whole = self.vocabulary.encode_sections(sections)
        tokens = self._framed(whole.tokens)
        # What was never tokenized is taken to have as many tokens a character as the rest.
        length = len(tokens) + (unseen and unseen * len(tokens) // chat.size)
        if len(tokens) > self.budget:
            sizes = [after - before for before, after in pairwise(whole.ends[len(head) - 1 : -1])]
            # Skip counting the head when it and the newest message are far below the limits, which is the usual case.
            if not (sizes and max(whole.ends[len(head) - 1], len(tokens) - whole.ends[-3]) < self.budget // 4):
                head = self._short_head(chat, [*turns[-1:], response])
                frame = len(self._tokens([*head, response]))
            else:
                frame = len(tokens) - sum(sizes)
            sections = [*head, *self._short_history(head, turns, response, sizes, frame), response]
            tokens = self._tokens(sections)
        if len(tokens) > self.budget:
            # The templates alone are too long; what counts most is at the end.
            opening = self.vocabulary.opening[: self.budget - 1]
            end = tokens[len(opening) - self.budget :].tolist()
            return Prompt(self.vocabulary.decode(end), opening + end, length - self.budget)
        if not tokens:
            # Empty templates are valid, but an engine needs something to continue.
            return Prompt("\n", self.vocabulary.encode([Piece("\n", True)]) or [0])
        return Prompt(text_of(sections), tokens.tolist(), length - len(tokens))

    def stop_tokens(self, stopping_words: list[str]) -> list[int]:
        """The token that ends the bot's turn, and stopping words that are special tokens: text would match neither."""
        _, found, after_message = self.formatter.bot_template.partition("{message}")
        ending = self.vocabulary.special_in(after_message)[:1] if found else []
        return sorted({*ending, *self.vocabulary.special_among(stopping_words)})

    def _tokens(self, sections: list[Section]) -> "array[int]":
        return self._framed(self.vocabulary.encode_sections(sections).tokens)

    def _framed(self, tokens: "array[int]") -> "array[int]":
        opening = array("i", self.vocabulary.opening)
        if tokens[: len(opening)] != opening:
            tokens = opening + tokens
        return tokens + array("i", self.vocabulary.closing) if self.closed else tokens

    def _form(self, template: str, chat: Chat) -> Form:
        return self.vocabulary.form(template, chat.bot_name, chat.user_name)

    def _turns(self, chat: Chat) -> list[Section]:
        user, bot = self._form(self.formatter.user_template, chat), self._form(self.formatter.bot_template, chat)
        return [(user if chat.is_users(one) else bot, one.message) for one in chat.chat_history]

    def _head(self, chat: Chat, memory: str, prompt: str) -> list[Section]:
        first = self._form(self.formatter.memory_template, chat), memory
        second = self._form(self.formatter.prompt_template, chat), prompt
        if self.preamble is None:
            return [first, second]
        # A model's own chat template has no empty turns.
        return [
            first if memory else (self._form(escape_template(self.preamble), chat), ""),
            *([second] if prompt else []),
        ]

    def _short_head(self, chat: Chat, end: list[Section]) -> list[Section]:
        """Cut memory and prompt to half the budget, or less if the newest message needs it. Both keep their start."""

        def head(length: int) -> list[Section]:
            return self._head(chat, chat.memory[:length], chat.prompt[:length])

        def fits(length: int) -> bool:
            if len(self._tokens(head(length))) > self.budget // 2:
                return False
            # A message that is too long by itself is cut anyway, and then takes only the other half.
            return len(self._tokens(head(length) + end)) <= self.budget or len(self._tokens(end)) > self.budget

        length = max(len(chat.memory), len(chat.prompt))
        if fits(length):
            return head(length)
        length = largest_fitting(length, fits, self.budget)
        return head(length) if length or fits(0) else []

    def _short_history(
        self, head: list[Section], turns: list[Section], response: Section, sizes: list[int], frame: int
    ) -> list[Section]:
        """`sizes` and `frame` only guess at the tokens of each turn and of the rest: the whole text counts."""
        lengths: dict[int, int] = {}

        def fits(count: int) -> bool:
            lengths[count] = len(self._tokens([*head, *turns[len(turns) - count :], response]))
            return lengths[count] <= self.budget

        guess = bisect_right(list(accumulate(reversed(sizes))), self.budget - frame)
        count = largest_fitting(len(turns), fits, guess)
        kept = turns[len(turns) - count :]
        if count == len(turns) or (count and self.formatter.truncate_by_message):
            return kept
        # The next message loses tokens from the left, inside its template. The newest one is never dropped whole.
        form, message = turns[-count - 1]
        starts = self.vocabulary.token_starts(message)

        def with_end(tokens: int) -> list[Section]:
            return [(form, message[starts[-tokens] :]), *kept]

        def end_fits(tokens: int) -> bool:
            return len(self._tokens([*head, *with_end(tokens), response])) <= self.budget

        tokens = largest_fitting(len(starts), end_fits, len(starts) - (lengths[count + 1] - self.budget))
        return with_end(tokens) if tokens else kept or [(form, message[-self.budget :])]
