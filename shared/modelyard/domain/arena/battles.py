"""Battles, what they come to for a model, and who should fight next. Pure."""

import random
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

Winner = Literal["left", "right", "tie"]
RETIRE_SUBJECT = "modelyard_retire"
MIN_BATTLES = 10
MAX_NAME = 128
MAX_ROWS = 10_000
"""Of one request that imports battles."""
# That of a model with some 50 battles. A newcomer gets no more of the traffic than such a one does.
_MOST_DOUBT = 50.0
_UNRATED = {
    "few": f"It has fewer than {MIN_BATTLES} battles.",
    "unlinked": "No chain of battles links it to the rated models.",
    "unknown": "Its battles do not place it among the others.",
}


class Battle(NamedTuple):
    left: str
    right: str
    winner: Winner


class Standing(NamedTuple):
    battles: int
    wins: int
    ties: int
    rating: float | None = None
    margin: float | None = None
    """Half of the 95% interval."""
    doubt: float | None = None
    """Its standard error if all other ratings were known, which is what its own battles can reduce."""
    unrated: str | None = None

    @property
    def win_ratio(self) -> float:
        return (self.wins + self.ties / 2) / self.battles

    def as_fields(self) -> dict[str, Any]:
        """Those of the record."""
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


class RetireRequest(BaseModel, frozen=True, extra="forbid"):
    dry_run: bool = False


class Retirement(BaseModel, frozen=True):
    submission_id: str
    reason: str
    spared_as: str | None = None
    """Why it stays nonetheless."""


def pairing_weights(doubt: float | None) -> tuple[float, float]:
    """As the first of a pair, and as its opponent. Opponents are spread more evenly, which links newcomers in."""
    doubt = min(doubt or _MOST_DOUBT, _MOST_DOUBT)
    return doubt**2, doubt


def choose_pair(doubts: Mapping[str, float | None], chance: random.Random) -> tuple[str, str]:
    """Two of at least two models, in random order."""
    weights = {name: pairing_weights(doubt) for name, doubt in doubts.items()}
    pair = chance.choices(list(weights), [first for first, _ in weights.values()])
    del weights[pair[0]]
    pair += chance.choices(list(weights), [second for _, second in weights.values()])
    chance.shuffle(pair)
    return pair[0], pair[1]
