"""The text of single tokens."""

from collections.abc import Iterable, Iterator
from functools import cache

from modelyard.inference.vocabulary import Piece, Vocabulary

PART_OF_A_CHARACTER = "\ufffd"
# A model can write bytes that never make a character.
_MOST_HELD = 32


class Spelling:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Some tokenizers drop the space before the first word, so tokens are decoded after a word of ours.
        self._before = vocabulary.encode([Piece("a", False)])
        self._skipped = len(vocabulary.decode(self._before))
        self.of = cache(self._of)

    def _of(self, *tokens: int) -> str:
        """Empty for an id that the tokenizer does not have."""
        return self._vocabulary.decode([*self._before, *tokens])[self._skipped :]

    def added_by_each(self, tokens: Iterable[int]) -> Iterator[str]:
        """A character that is spread over several tokens comes with the last of them."""
        held: list[int] = []
        given = 0
        for token in tokens:
            held.append(token)
            text = self.of(*held)
            whole = text.rstrip(PART_OF_A_CHARACTER) if len(held) < _MOST_HELD else text
            yield whole[given:]
            held, given = ([], 0) if whole == text else (held, max(given, len(whole)))
