"""Caches a conversation's tokens turn by turn, so that a continued conversation costs only its new turns.

Tokens can merge across the join between two turns. So each turn is tokenized together with the last few characters
before it, which shows how it changes the tokens at the join.
"""

import re
from array import array
from collections.abc import Sequence
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from tokenizers import Tokenizer

_TAIL = 24
# For this many texts or fewer, waking the tokenizer's threads takes longer than they save.
_FEW_TEXTS = 12
# The text in each of two generations, for all models together. With the tokens, that is about 200 MB at most.
_GENERATION_CHARACTERS = 32_000_000
_ENTRY_OVERHEAD = 200


class _Join(NamedTuple):
    expected: "array[int]"
    """How the tokens so far have to end: a token that the turn leaves alone, and those that it changes."""
    replacement: "array[int]"


class CachedTokens(NamedTuple):
    tokens: "array[int]"
    ends: list[int]
    """How many tokens there were after each text; empty where that is not known."""


Text = tuple[str, tuple[str, ...], bool]
"""A text, the special tokens that it may contain, and whether it starts with one that resets the tokenizer."""
_Key = tuple[int, str, str, tuple[str, ...]]
_IMPOSSIBLE = _Join(array("i", [-1]), array("i"))


_K = TypeVar("_K")
_V = TypeVar("_V")


class Generations(Generic[_K, _V]):
    """Drops entries that are unused for two generations. Threads may share it: a race loses at most one entry."""

    def __init__(self) -> None:
        self.young: dict[_K, _V] = {}
        self.old: dict[_K, _V] = {}
        self._characters = 0

    def put(self, key: _K, value: _V, characters: int) -> None:
        self._characters += characters + _ENTRY_OVERHEAD
        if self._characters > _GENERATION_CHARACTERS:
            self.old, self.young, self._characters = self.young, {}, 0
        self.young[key] = value


_JOINS: Generations[_Key, _Join] = Generations()
_SERIALS = count()


def encode_each(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    batches = [texts] if len(texts) > _FEW_TEXTS else [[one] for one in texts]
    return [one.ids for batch in batches for one in tokenizer.encode_batch_fast(batch, add_special_tokens=False)]


class TokenCache:
    def __init__(self, tokenizer: Tokenizer, special: re.Pattern[str], longest_special: int) -> None:
        self._tokenizer = tokenizer
        self._special = special
        self._tail = max(_TAIL, longest_special + 1)
        self._serial = next(_SERIALS)

    def encode(self, texts: Sequence[Text]) -> CachedTokens | None:
        """None if a text has unexpected special tokens, or if a join cannot be tokenized with certainty."""
        keys, before, size, serial = [], "", self._tail, self._serial
        for text, placed, is_fresh in texts:
            keys.append((serial, "" if is_fresh else before[-size:], text, placed))
            before = text if len(text) >= size else before[-size:] + text
        joins = list(map(_JOINS.young.get, keys))
        if not all(joins):
            computed = self._learn([key for key, join in zip(keys, joins, strict=True) if join is None])
            joins = [join or computed[key] for key, join in zip(keys, joins, strict=True)]
        tokens, ends = array("i"), []
        for expected, replacement in filter(None, joins):
            if not expected:
                tokens += replacement
            elif tokens[-len(expected) :] == expected:
                tokens[-len(expected) :] = replacement
            else:
                return None
            ends.append(len(tokens))
        return CachedTokens(tokens, ends)

    def _learn(self, keys: list[_Key]) -> dict[_Key, _Join]:
        joins = {key: join for key in keys if (join := _JOINS.old.get(key))}
        new = [key for key in keys if key not in joins]
        asked = list({one: None for _, tail, text, _ in new for one in (tail, tail + text) if one})
        found: dict[str, list[int]] = {"": []}
        found |= zip(asked, encode_each(self._tokenizer, asked), strict=True)
        joins |= {key: self._join(key, found[key[1]], found[key[1] + key[2]]) for key in new}
        for key, join in joins.items():
            _JOINS.put(key, join, len(key[2]))
        return joins

    def _join(self, key: _Key, alone: list[int], together: list[int]) -> _Join:
        _, tail, text, placed = key
        if tuple(self._special.findall(text)) != placed:
            return _IMPOSSIBLE
        if not text:
            return _Join(array("i"), array("i"))
        for match in self._special.finditer(tail + text[: self._tail]):
            if match.start() < len(tail) < match.end():
                return _IMPOSSIBLE
        if len(tail) < self._tail:
            # The tail is all that there is so far.
            return _Join(array("i", alone), array("i", together))
        kept = len(alone)
        while alone[:kept] != together[:kept]:
            kept -= 1
        # The tail's first token may be an effect of the cut, and inside one long word any token may.
        has_break = any(map(str.isspace, tail.strip())) or tail[-1].isspace() != text[0].isspace()
        if kept < 2 or not (has_break or self._special.search(tail) or self._special.match(text)):
            return _IMPOSSIBLE
        return _Join(array("i", alone[kept - 1 :]), array("i", together[kept - 1 :]))
