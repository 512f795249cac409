"""Tokenizes a template's text so that only the template can place a special token.

A template mixes its own text with the users'. So before it runs, a mark goes inside each special-token string of the
conversation. The special tokens in the result are then the template's, and the marks are taken out again.
"""

import re
import secrets
from array import array
from collections.abc import Iterable
from itertools import count
from typing import Any, cast

from modelyard.domain.chat.conversation import Conversation, Turn
from modelyard.domain.chat.template import ChatTemplate
from modelyard.inference.token_cache import Generations
from modelyard.inference.vocabulary import Piece, Vocabulary

# Digits pass unchanged through `tojson`, `upper` and the like.
_MARK = str(10**23 + secrets.randbelow(9 * 10**23))
_SPLIT_AT = re.compile(r"""split\(\s*(['"])(.+?)\1""")
_SAMPLE = 2048
_SEGMENTS: Generations[tuple[int, str], "array[int]"] = Generations()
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

    def marked(self, conversation: Conversation) -> Conversation:
        messages, marker = conversation.messages, self._marker
        contents = "".join([turn["content"] for turn in messages])
        is_plain = not any(first in contents for first in marker.first_characters)
        return Conversation(
            [turn if is_plain and len(turn) == 2 else self._marked_turn(turn) for turn in messages],
            marker.marked(conversation.tools),
            marker.marked(conversation.template_kwargs),
        )

    def _marked_turn(self, turn: Turn) -> Turn:
        marked = self._marker.marked(turn)
        if turn["role"] == "assistant" and self._reply_marker is not self._marker:
            marked["content"] = self._reply_marker.marked(turn["content"])
        return cast(Turn, marked)

    def segments(self, text: str) -> list[tuple[int, str]]:
        """Parts that are tokenized alike wherever they stand, so that a continued chat costs only its new turns."""
        if not self._dividers:
            return [(self._serial, text)]
        divider, serial = max(self._dividers, key=text[-_SAMPLE:].count), self._serial
        first, *others = text.split(divider)
        return [(serial, first), *[(serial, divider + one) for one in others]]

    def unknown(self, segments: list[tuple[int, str]]) -> int:
        """How many characters `encode` will have to tokenize."""
        return sum([len(key[1]) for key in segments if key not in _SEGMENTS.young])

    def encode(self, segments: list[tuple[int, str]]) -> "array[int]":
        parts = list(map(_SEGMENTS.young.get, segments))
        if None in parts:
            learned = self._learn({key for key, part in zip(segments, parts, strict=True) if part is None})
            parts = [learned[key] if part is None else part for key, part in zip(segments, parts, strict=True)]
        return array("i", b"".join(cast(list[bytes], parts)))

    def _learn(self, keys: set[tuple[int, str]]) -> dict[tuple[int, str], "array[int]"]:
        learned = {key: part for key in keys if (part := _SEGMENTS.old.get(key)) is not None}
        plain = [key for key in keys if key not in learned and _MARK not in key[1]]
        for key, tokens in zip(plain, self._vocabulary.encode_each([text for _, text in plain]), strict=True):
            learned[key] = array("i", tokens)
        for key in keys - set(learned):
            learned[key] = array("i", self._vocabulary.encode([Piece(one, True) for one in key[1].split(_MARK)]))
        for key, part in learned.items():
            _SEGMENTS.put(key, part, len(key[1]))
        return learned
