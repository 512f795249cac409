"""Takes the spaces from around a text that arrives in parts, and ends it at a stopping word."""

from collections.abc import Sequence


class Trimmer:
    def __init__(self, stopping_words: Sequence[str] = ()) -> None:
        self._words = stopping_words
        self._held = ""
        self._has_begun = False
        self.has_stopped = False

    def feed(self, text: str, is_last: bool = False) -> str:
        """What is now sure to be in the result. Spaces before the text do not count as stopping words."""
        if self.has_stopped:
            return ""
        text = self._held + text if self._has_begun else text.lstrip()
        self._has_begun = self._has_begun or bool(text)
        # The word that is complete first wins, so the result does not depend on where the parts were divided.
        found = [(start + len(word), start) for word in self._words if (start := text.find(word)) >= 0]
        if found:
            self.has_stopped = True
            return text[: min(found)[1]].rstrip()
        sure = text[: len(text) if is_last else self._start_of_a_word(text)].rstrip()
        self._held = text[len(sure) :]
        return sure

    def _start_of_a_word(self, text: str) -> int:
        """Where the longest end of the text begins that more text could make a stopping word."""
        first = len(text)
        for word in self._words:
            start = text.find(word[0], max(len(text) - len(word) + 1, 0))
            while 0 <= start < first and not word.startswith(text[start:]):
                start = text.find(word[0], start + 1)
            first = min(first, start) if start >= 0 else first
        return first
