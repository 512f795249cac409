"""A model's results in the arena, and its rating."""

from typing import Any, NamedTuple

MIN_BATTLES = 10
_UNRATED = {
    "few": f"The model has fewer than {MIN_BATTLES} battles.",
    "unlinked": "No chain of battles links the model to the rated models.",
    "unknown": "The model's battles are not enough to rank it among the others.",
    "unserved": "The model ended before it served, so these battles cannot be its own.",
}


class Standing(NamedTuple):
    battles: int
    wins: int
    ties: int
    rating: float | None = None
    margin: float | None = None
    """Half of the 95% interval."""
    standard_error: float | None = None
    """Its standard error if all other ratings were known, which is what its own battles can reduce."""
    unrated: str | None = None

    @property
    def win_ratio(self) -> float:
        return (self.wins + self.ties / 2) / self.battles

    def as_fields(self) -> dict[str, Any]:
        """The standing as fields of the record."""
        rating, margin = self.rating, self.margin or 0
        return {
            "celo_rating": rating,
            "celo_interval": None if rating is None else [round(rating - margin, 2), round(rating + margin, 2)],
            "celo_reason": _UNRATED.get(self.unrated or ""),
            "num_battles": self.battles,
            "num_wins": self.wins,
            "num_ties": self.ties,
            "win_ratio": self.win_ratio,
        }
