"""What a template writes around the messages' texts. Filling it in takes neither the template nor its process."""

from typing import NamedTuple, Self

from pydantic import BaseModel, NonNegativeInt, ValidationError

# So that a template cannot multiply a chat in the service's own memory.
_MOST_REPEATS = 2
_MOST_ABSENT = 32


class _Trace(BaseModel, strict=True):
    parts: list[str | NonNegativeInt]
    absent: list[str]
    is_stripped: bool


class Skeleton(NamedTuple):
    literals: list[str]
    """What comes before, between and after the texts."""
    order: list[int]
    """The numbers of the messages, as their texts appear."""
    absent: list[str]
    """The template looked for these in a text, and was told that they are not there."""
    is_stripped: bool
    """The template was told that no text has white space at its ends."""

    @classmethod
    def parse(cls, text: str, messages: int) -> Self | None:
        try:
            trace = _Trace.model_validate_json(text)
        except ValidationError:
            return None
        literals, order = [""], []
        for part in trace.parts:
            if isinstance(part, str):
                literals[-1] += part
            else:
                literals.append("")
                order.append(part)
        ranked = sorted(order)
        repeats = any(one == other for one, other in zip(ranked, ranked[_MOST_REPEATS:], strict=False))
        if repeats or max(order, default=0) >= messages or len(trace.absent) > _MOST_ABSENT:
            return None
        return cls(literals, order, trace.absent, trace.is_stripped)

    def filled(self, texts: list[str]) -> str | None:
        """None if a text is not as the template was told."""
        if not all(texts) or (self.is_stripped and list(map(str.strip, texts)) != texts):
            return None
        if self.absent and any(map("\0".join(texts).__contains__, self.absent)):
            return None
        parts = [""] * (2 * len(self.order) + 1)
        parts[::2], parts[1::2] = self.literals, map(texts.__getitem__, self.order)
        return "".join(parts)
