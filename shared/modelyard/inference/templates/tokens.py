"""Tokenizes a template's text so that only the template can place a special token.

A template mixes its own text with the users'. So before it runs, a mark goes inside each special-token string of the
conversation. The special tokens in the result are then the template's, and the marks are taken out again.
"""

import re
import secrets
from array import array
from collections.abc import Iterable
from itertools import chain, count, repeat
from typing import Any, cast

from modelyard.domain.chat.conversation import Conversation, Turn
from modelyard.domain.chat.template import ChatTemplate
from modelyard.inference.token_cache import Generations
from modelyard.inference.vocabulary import Piece, Vocabulary

# Digits pass unchanged through `tojson`, `upper` and the like.
_MARK = str(10**23 + secrets.randbelow(9 * 10**23))
_SPLIT_AT = re.compile(r"""split\(\s*(['"])(.+?)\1""")
_SAMPLE = 512
Segment = tuple[int, str, str]
"""Whose it is, the special token that it starts with, and its text."""
_SEGMENTS: Generations[Segment, bytes] = Generations()
_SERIALS = count()


def unmarked(text: str) -> str:
    return text.replace(_MARK, "")


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, words)) or "(?!)"


class _Marker:
    def __init__(self, special: Iterable[str]) -> None:
        special = [one for one in special if len(one) > 1]
        self.first_characters = {one[0] for one in special}
        self._whole = re.compile(f"(?={_any_of(special)})(.)", re.DOTALL)
        # Not those that begin like a word, or the keys that a template looks up could get a mark.
        self._beginnings = {one[:end] for one in special if not one[0].isalnum() for end in range(1, len(one))}
        self._longest = max(map(len, special), default=0)

    def marked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.marked(key): self.marked(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.marked(inner) for inner in value]
        if not isinstance(value, str) or not any(first in value for first in self.first_characters):
            return value
        text = self._whole.sub(rf"\g<1>{_MARK}", value)
        # What follows in the prompt could complete a special token that this text only begins.
        end = len(text.rstrip())
        for start in reversed(range(max(end - self._longest, 0), end)):
            if text[start:end] in self._beginnings:
                return text[: start + 1] + _MARK + text[start + 1 :]
        return text


class TemplateTokens:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate) -> None:
        self._vocabulary = vocabulary
        self._serial = next(_SERIALS)
        source = f"{template.source}{template.tool_source or ''}"
        self._marker = _Marker(vocabulary.special)
        # A template finds the reasoning in an earlier reply by splitting it at these, and so has to see them.
        delimiters = {found for _, found in _SPLIT_AT.findall(source)} & set(vocabulary.special)
        self._reply_marker = _Marker(set(vocabulary.special) - delimiters) if delimiters else self._marker
        self._dividers = vocabulary.dividers_in(f"{source}{template.variables}")

    def needs_marks(self, conversation: Conversation) -> bool:
        """A quick look that may say yes without need."""
        texts = [turn["content"] for turn in conversation.messages if len(turn) == 2]
        if len(texts) < len(conversation.messages) or conversation.tools or conversation.template_kwargs:
            return True
        text = "".join(texts)
        return any(first in text for first in self._marker.first_characters)

    def marked(self, conversation: Conversation) -> Conversation:
        marked = self._marker.marked
        turns = list(map(self._marked_turn, conversation.messages))
        return Conversation(turns, marked(conversation.tools), marked(conversation.template_kwargs))

    def _marked_turn(self, turn: Turn) -> Turn:
        marker = self._reply_marker if turn["role"] == "assistant" else self._marker
        others = turn if len(turn) == 2 else self._marker.marked(turn | {"content": ""})
        return cast(Turn, others | {"content": marker.marked(turn["content"])})

    def segments(self, text: str) -> list[Segment]:
        """Parts that are tokenized alike wherever they stand, so that a continued chat costs only its new turns."""
        if not self._dividers:
            return [(self._serial, "", text)]
        divider = max(self._dividers, key=text[-_SAMPLE:].count)
        return list(zip(repeat(self._serial), chain([""], repeat(divider)), text.split(divider)))

    def unknown(self, segments: list[Segment]) -> int:
        """How many characters `encode` will have to tokenize."""
        return sum([len(one[2]) for one in segments if one not in _SEGMENTS.young])

    def encode(self, segments: list[Segment]) -> "array[int]":
        parts = list(map(_SEGMENTS.young.get, segments))
        if None in parts:
            learned = self._learn({one for one, part in zip(segments, parts, strict=True) if part is None})
            parts = list(map(learned.get, segments, parts))
        return array("i", b"".join(cast(list[bytes], parts)))

    def _learn(self, segments: set[Segment]) -> dict[Segment, bytes]:
        learned = {one: _SEGMENTS.old.get(one) for one in segments}
        texts = {one: one[1] + one[2] for one, part in learned.items() if part is None}
        plain = {one: text for one, text in texts.items() if _MARK not in text}
        tokens = dict(zip(plain, self._vocabulary.encode_each(list(plain.values())), strict=True))
        for one in texts.keys() - plain.keys():
            tokens[one] = self._vocabulary.encode([Piece(part, True) for part in texts[one].split(_MARK)])
        parts = {one: part or array("i", tokens.get(one, ())).tobytes() for one, part in learned.items()}
        for one, part in parts.items():
            _SEGMENTS.put(one, part, len(one[2]))
        return parts
