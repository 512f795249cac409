"""Which parts of a conversation go first when it is too long for the model. Pure."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Self

from modelyard.domain.chat.conversation import SYSTEM_ROLES, Turn

# A guess at the characters that a template adds to each turn.
_FRAME = 20


@dataclass(frozen=True)
class History:
    """The head and the newest exchange always stay. Between them are spans of turns that can be dropped whole."""

    turns: list[Turn]
    head: int
    """How many turns open the conversation: its system messages, or a chat's memory and `prompt`."""

    @classmethod
    def of(cls, turns: list[Turn]) -> Self:
        return cls(turns, next((at for at, turn in enumerate(turns) if turn["role"] not in SYSTEM_ROLES), len(turns)))

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        """Oldest first: earlier exchanges, and then the rounds of tool calls since the user last spoke."""
        roles, head = [turn["role"] for turn in self.turns], self.head
        users = [at for at in range(head, len(roles)) if roles[at] == "user"]
        newest = users[-1] if users else head - 1
        starts = users
        if head and roles[head - 1] == "user":
            # The head ends with a user's turn, so the roles alternate if the rest begins with the bot's.
            starts = [at for at in range(head, newest) if roles[at] == "assistant"] + users[-1:]
        rounds = [at for at in range(newest + 1, len(roles)) if roles[at] == "assistant"]
        return [(start, end) for start, end in (*pairwise([head, *starts]), *pairwise(rounds)) if start < end]

    @cached_property
    def _offsets(self) -> list[int]:
        sizes = [len(turn["content"]) + _FRAME if len(turn) == 2 else len(str(turn)) for turn in self.turns]
        return list(accumulate(sizes, initial=0))

    @property
    def size(self) -> int:
        """Roughly, in characters."""
        return self._offsets[-1]

    def spans_for(self, size: float, *, newest_first: bool) -> int:
        """How many spans it takes to reach that size, or all of them."""
        offsets, count = self._offsets, 0
        for start, end in reversed(self.spans) if newest_first else self.spans:
            count += 1
            if (size := size - offsets[end] + offsets[start]) <= 0:
                break
        return count

    def newest(self, count: int) -> "History":
        """With only that many of the spans."""
        kept, position = [], 0
        for start, end in self.spans[: len(self.spans) - count]:
            kept += self.turns[position:start]
            position = end
        return History(kept + self.turns[position:], self.head)

    def cut(self, start_of: Callable[[str], str], end_of: Callable[[str], str]) -> "History":
        """The texts of the head keep their start, and the others their end."""
        turns = [turn.copy() for turn in self.turns]
        for at, turn in enumerate(turns):
            turn["content"] = (start_of if at < self.head else end_of)(turn["content"])
            if "reasoning_content" in turn:
                turn["reasoning_content"] = end_of(turn["reasoning_content"])
        return History(turns, self.head)
