"""What an evaluation keeps in memory of one model: a few numbers for each example, and no text. Pure."""

from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from modelyard.domain.evaluations.dataset import BLOCK
from modelyard.domain.evaluations.records import Likelihood, PairVerdict, StoredReply

T = TypeVar("T")
_STRETCH = 20


def is_repetitive(text: str) -> bool:
    """Whether most of its stretches of 20 characters repeat an earlier one. Not all scripts have spaces."""
    stretches = [text[start : start + _STRETCH] for start in range(len(text) - _STRETCH + 1)]
    return len(stretches) >= _STRETCH and len(set(stretches)) < len(stretches) / 2


class Shape(NamedTuple):
    """Of a reply."""

    length: int
    is_cut_off: bool
    is_repetitive: bool
    lost_input: bool


def shape_of(reply: StoredReply) -> Shape | None:
    if reply.error is not None:
        return None
    return Shape(len(reply.text.strip()), reply.is_cut_off, is_repetitive(reply.text), reply.dropped_input_tokens > 0)


class Column(Generic[T]):
    """An entry for each example, which is None where the example gave nothing. Blocks arrive in any order."""

    def __init__(self) -> None:
        self.blocks: dict[int, list[T | None]] = {}

    def lacking(self, examples: int) -> list[int]:
        return [block for block in range(-(-examples // BLOCK)) if block not in self.blocks]

    def first(self, examples: int | None = None) -> list[T | None]:
        return [entry for block in sorted(self.blocks) for entry in self.blocks[block]][:examples]

    def present(self, examples: int) -> list[T]:
        return [entry for entry in self.first(examples) if entry is not None]


@dataclass(frozen=True)
class Tally:
    shapes: Column[Shape] = field(default_factory=Column)
    likelihoods: Column[Likelihood] = field(default_factory=Column)
    scores: Column[float] = field(default_factory=Column)
    verdicts: Column[PairVerdict] = field(default_factory=Column)
