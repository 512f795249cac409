"""The result of a battle between two models."""

from typing import Literal, NamedTuple

Winner = Literal["left", "right", "tie"]
MAX_NAME = 128
MAX_ROWS = 10_000
"""The limit for one request that imports battles."""


class Battle(NamedTuple):
    left: str
    right: str
    winner: Winner
