"""What an evaluation stores for each example."""

from pydantic import BaseModel


class StoredReply(BaseModel, frozen=True):
    text: str
    """The answer, without reasoning."""
    tokens: int = 0
    is_cut_off: bool = False
    dropped_input_tokens: int = 0
    error: str | None = None
    """Why the model could not answer this example, such as a chat that it refuses as too long."""


class Likelihood(BaseModel, frozen=True):
    """Of the reference reply."""

    bits: float
    size: int
    """The reply's bytes in UTF-8."""
    is_cut: bool = False
    """Only its start fitted the model's context, and both figures are of that."""


class Logprobs(BaseModel, frozen=True):
    """What a model expects at each counted token of a text."""

    actual: list[float]
    """The log-probability of the text's own token."""
    top_tokens: list[list[int]]
    """The likeliest first."""
    top_logprobs: list[list[float]]


class PairVerdict(BaseModel, frozen=True):
    """The candidate's share of the win, from 0 to 1, in each order. Null is a verdict that could not be read."""

    as_first: float | None
    as_second: float | None
    is_identical: bool = False
    """The replies are the same, which is a tie that no judge was asked about."""
    is_too_long: bool = False
    """A verdict is null because the pair does not fit the judge's context."""

    @property
    def first_position(self) -> float | None:
        """The share that went to whichever reply was shown first. The first-position rate is the mean of these."""
        if self.is_identical or self.as_first is None or self.as_second is None:
            return None
        return (self.as_first + 1 - self.as_second) / 2

    @property
    def share(self) -> float | None:
        """One order alone would carry the judge's preference for a position."""
        return None if self.as_first is None or self.as_second is None else (self.as_first + self.as_second) / 2
