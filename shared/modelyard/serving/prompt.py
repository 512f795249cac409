"""A chat as a prompt that fits: memory, prompt, history and the response template, in that order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from modelyard.domain.chat import Chat, Message
from modelyard.domain.formatter import Formatter, parse_template
from modelyard.serving.vocabulary import Piece, Section, Vocabulary


class Prompt(NamedTuple):
    text: str
    tokens: list[int]


@lru_cache(maxsize=1024)
def _parts_of(template: str) -> tuple[Piece, ...]:
    """A placeholder is a piece that holds its name."""
    return tuple(Piece(part.text, not part.is_placeholder) for part in parse_template(template))


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest n up to the limit that fits, or 0. Grows from below, so that a huge chat costs little."""
    low, high = 0, 1
    while high <= limit and fits(high):
        low, high = high, 2 * high
    high = min(high, limit + 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


@dataclass(frozen=True)
class PromptBuilder:
    vocabulary: Vocabulary
    formatter: Formatter
    budget: int
    preamble: str | None = None
    closed: bool = False
    """A scorer's input ends with the tokenizer's closing tokens; a prompt to be continued does not."""

    def build(self, chat: Chat) -> Prompt:
        # A scorer reads a finished conversation, with no turn opened for it.
        response = self._render("" if self.closed else self.formatter.response_template, chat)
        turns = [self._turn(chat, message) for message in chat.chat_history]
        sections = [*self._head(chat, chat.memory, chat.prompt), *turns, response]
        tokens = self._tokens(sections)
        if len(tokens) > self.budget:
            head = self._short_head(chat, response)
            sections = [*head, *self._short_history(chat, turns, head, response), response]
            tokens = self._tokens(sections)
        if len(tokens) > self.budget:
            # The templates alone are too long; what counts most is at the end.
            opening = self.vocabulary.opening[: self.budget - 1]
            tokens = opening + tokens[len(opening) - self.budget :]
            return Prompt(self.vocabulary.decode(tokens[len(opening) :]), tokens)
        if not tokens:
            # Empty templates are valid, but an engine needs something to continue.
            return Prompt("\n", self.vocabulary.encode([Piece("\n", True)]) or [0])
        return Prompt("".join([section.text for section in sections]), tokens)

    def stop_tokens(self, stopping_words: list[str]) -> list[int]:
        """The token that ends the bot's turn, and stopping words that are special tokens: text would match neither."""
        _, found, after_message = self.formatter.bot_template.partition("{message}")
        ending = self.vocabulary.special_in(after_message)[:1] if found else []
        special = self.vocabulary.special
        return sorted({*ending, *(special[word] for word in stopping_words if word in special)})

    def _tokens(self, sections: list[Section]) -> list[int]:
        """Always of the whole text: tokens merge across the joins, so counts of the parts do not add up."""
        tokens, opening = self.vocabulary.encode_sections(sections), self.vocabulary.opening
        if tokens[: len(opening)] != opening:
            tokens = opening + tokens
        return tokens + (self.vocabulary.closing if self.closed else [])

    def _render(self, template: str, chat: Chat, **values: str) -> Section:
        values["bot_name"], values["user_name"] = chat.bot_name, chat.user_name
        parts = _parts_of(template)
        return self.vocabulary.section(
            [part if part.is_template else Piece(values[part.text], False) for part in parts]
        )

    def _turn(self, chat: Chat, message: Message, start: int = 0) -> Section:
        template = self.formatter.user_template if chat.is_users(message) else self.formatter.bot_template
        return self._render(template, chat, message=message.message[start:])

    def _head(self, chat: Chat, memory: str, prompt: str) -> list[Section]:
        first = self._render(self.formatter.memory_template, chat, memory=memory)
        second = self._render(self.formatter.prompt_template, chat, prompt=prompt)
        if self.preamble is None:
            return [first, second]
        # A model's own chat template has no empty turns.
        return [
            first if memory else self.vocabulary.section([Piece(self.preamble, True)]),
            *([second] if prompt else []),
        ]

    def _short_head(self, chat: Chat, response: Section) -> list[Section]:
        """Within half the budget, and less if the newest message needs it. Both keep their beginnings."""
        end = [*(self._turn(chat, message) for message in chat.chat_history[-1:]), response]
        # One that is too long by itself is cut anyway, and then takes only the other half.
        must_follow = end if len(self._tokens(end)) <= self.budget else []

        def head(length: int) -> list[Section]:
            return self._head(chat, chat.memory[:length], chat.prompt[:length])

        def fits(length: int) -> bool:
            sections = head(length)
            within_half = len(self._tokens(sections)) <= self.budget // 2
            return within_half and len(self._tokens(sections + must_follow)) <= self.budget

        length = max(len(chat.memory), len(chat.prompt))
        length = length if fits(length) else _most(length, fits)
        return head(length) if length or fits(length) else []

    def _short_history(self, chat: Chat, turns: list[Section], head: list[Section], response: Section) -> list[Section]:
        def fits(history: list[Section]) -> bool:
            return len(self._tokens([*head, *history, response])) <= self.budget

        def newest(count: int) -> list[Section]:
            return turns[len(turns) - count :]

        count = _most(len(turns), lambda count: fits(newest(count)))
        kept = newest(count)
        if count == len(turns) or (count and self.formatter.truncate_by_message):
            return kept
        # The next message is cut from the left, inside its template. The newest one is never dropped whole.
        cut = chat.chat_history[-count - 1]

        def with_end(length: int) -> list[Section]:
            return [self._turn(chat, cut, len(cut.message) - length), *kept]

        length = _most(len(cut.message), lambda length: fits(with_end(length)))
        return with_end(length) if length else kept or with_end(min(len(cut.message), self.budget))
