"""Tokenizes text so that only a template can place a special token. In a user's text, it stays plain text."""

import re
from array import array
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

from tokenizers import Encoding, Tokenizer

from modelyard.domain.chat.formatter import parse_template
from modelyard.inference.token_cache import CachedTokens, TokenCache, encode_each


class Piece(NamedTuple):
    text: str
    is_template: bool


class Form(NamedTuple):
    """A template with the names filled in. Its own placeholder is a gap, which may come any number of times."""

    pieces: list[Piece | None]
    around_gaps: list[str]
    placed: tuple[str, ...]
    """Its special tokens."""
    is_fresh: bool
    """It opens with a special token, so that what comes before makes no difference to its tokens."""


Section = tuple[Form, str]
"""A form, and what goes in its gaps."""


def text_of(sections: Sequence[Section]) -> str:
    return "".join([value.join(form.around_gaps) for form, value in sections])


def pieces_of(sections: Sequence[Section]) -> list[Piece]:
    return [piece or Piece(value, False) for form, value in sections for piece in form.pieces]


def _encoded(tokenizer: Tokenizer, text: str) -> Encoding:
    """Unlike `encode`, the batch methods release the GIL, so a long text in a thread does not stall the event loop."""
    return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0]


class Vocabulary:
    def __init__(self, tokenizer_json: str) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.special: dict[str, int] = {token.content: number for number, token in added.items() if token.special}
        self._added = [one.content for one in added.values()]
        self._dividers = {
            one.content for one in added.values() if not (one.lstrip or one.single_word or one.normalized)
        }
        longest_first = sorted(self.special, key=len, reverse=True)
        self._special_text = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._token_cache = TokenCache(self._tokenizer, self._special_text, max(map(len, self.special), default=0))
        self.form = lru_cache(maxsize=256)(self._form)
        sample = self._tokenizer.encode("a")
        own = [position for position, source in enumerate(sample.sequence_ids) if source is not None] or [1]
        self.opening: list[int] = sample.ids[: own[0]]
        """What the tokenizer puts before any text, such as BOS."""
        self.closing: list[int] = sample.ids[own[-1] + 1 :]

    def special_among(self, words: list[str]) -> list[int]:
        """The ids of those words that are special tokens."""
        return [self.special[word] for word in words if word in self.special]

    def special_in(self, text: str) -> list[int]:
        return [self.special[found] for found in self._special_text.findall(text)]

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def token_starts(self, text: str) -> list[int]:
        """Where in the text each of its tokens begins."""
        return [start for start, _ in self._tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets]

    def count(self, text: str) -> int:
        return len(_encoded(self._tokenizer, text))

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """Special-token strings become special tokens."""
        return encode_each(self._tokenizer, texts)

    def dividers_in(self, text: str) -> list[str]:
        """The special tokens in the text before which any text can be split without a change to its tokens."""
        found = sorted(self._dividers.intersection(self._special_text.findall(text)))
        return [one for one in found if not any(one in other and one != other for other in self._added)]

    def encode_sections(self, sections: Sequence[Section]) -> CachedTokens:
        """The tokens that `encode` gives for their pieces, but quickly where they have been seen before."""
        cached = self._token_cache.encode(
            [(value.join(around_gaps), placed, is_fresh) for (_, around_gaps, placed, is_fresh), value in sections]
        )
        return cached or CachedTokens(array("i", self.encode(pieces_of(sections))), [])

    def encode(self, pieces: Sequence[Piece]) -> list[int]:
        """Without the opening and closing tokens."""
        text = "".join(piece.text for piece in pieces)
        placed: list[re.Match[str]] = []
        offset = 0
        for piece in pieces:
            if piece.is_template:
                placed += self._special_text.finditer(text, offset, offset + len(piece.text))
            offset += len(piece.text)
        if [match.span() for match in placed] == [match.span() for match in self._special_text.finditer(text)]:
            # As one string, the way the model saw it in training.
            return list(_encoded(self._tokenizer, text).ids)
        tokens, offset = [], 0
        for match in placed:
            tokens += [*self._as_text(text[offset : match.start()]), self.special[match[0]]]
            offset = match.end()
        return tokens + self._as_text(text[offset:])

    def _form(self, template: str, bot_name: str, user_name: str) -> Form:
        names = {"bot_name": Piece(bot_name, False), "user_name": Piece(user_name, False)}
        pieces = [
            names.get(one.text) if one.is_placeholder else Piece(one.text, True) for one in parse_template(template)
        ]
        around_gaps = [""]
        for piece in pieces:
            if piece is None:
                around_gaps.append("")
            else:
                around_gaps[-1] += piece.text
        literals = (piece.text for piece in pieces if piece and piece.is_template)
        placed = tuple(found for text in literals for found in self._special_text.findall(text))
        is_fresh = bool(placed) and placed[0] in self._dividers and template.startswith(placed[0])
        return Form(pieces, around_gaps, placed, is_fresh)

    def _as_text(self, text: str) -> list[int]:
        tokens: list[int] = _encoded(self._literal, text).ids
        # A unigram model has its special tokens among its words too, and finds them unless they are cut in two.
        match = self._special_text.search(text)
        if match and len(match[0]) > 1 and set(tokens) & set(self.special_in(text)):
            cuts = [0, *(found.start() + 1 for found in self._special_text.finditer(text)), len(text)]
            parts = self._literal.encode_batch([text[a:b] for a, b in pairwise(cuts)], add_special_tokens=False)
            return [token for part in parts for token in part.ids]
        return tokens

    @cached_property
    def _literal(self) -> Tokenizer:
        """It shares the model. Parsing a copy would hold the GIL, and so stall every chat, for up to a second."""
        tokenizer = Tokenizer(self._tokenizer.model)
        tokenizer.normalizer, tokenizer.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        tokenizer.add_tokens([token for _, token in sorted(self._tokenizer.get_added_tokens_decoder().items())])
        tokenizer.encode_special_tokens = True
        return tokenizer
