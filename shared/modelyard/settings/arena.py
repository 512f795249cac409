"""Settings of battles, ratings and retirement."""

from typing import Literal

from pydantic import BaseModel, Field


class ArenaSettings(BaseModel):
    anchor_model: str | None = Field(
        default=None,
        min_length=1,
        description="The id or alias whose [rating](../how-to/arena.md) is fixed. Unset: the mean is.",
    )
    anchor_rating: float = Field(default=1000, ge=-5000, le=5000, description="What it is fixed at.")
    rating_interval: float = Field(default=2, gt=0, description="Seconds between the arena's looks at new battles.")
    developers_vote: bool = Field(
        default=True, description="Let developers' keys start battles and vote. Turn it off for a competition."
    )
    retirement: Literal["on", "dry_run", "off"] = Field(
        default="on",
        description="Whether the arena [retires](../how-to/arena.md#retirement) models; `dry_run` only logs it.",
    )
    keep_top: int = Field(default=5, ge=1, description="A model that is clearly outside this many is retired.")
    max_battles: int = Field(
        default=30_000, ge=10, description="Battles after which a close case is decided on its estimate."
    )
    max_lifetime: float | None = Field(
        default=None, gt=0, description="Seconds of serving after which a model is retired. Unset: no limit."
    )
