"""Settings of battles, ratings and retirement."""

from typing import Literal

from pydantic import BaseModel, Field


class ArenaSettings(BaseModel):
    anchor_model: str | None = Field(default=None, min_length=1)
    """The id or alias of the model whose [rating](../how-to/arena.md#ratings) is fixed. Unset: the mean rating is
    fixed."""
    anchor_rating: float = Field(default=1000, ge=-5000, le=5000)
    """The fixed rating of the anchor model, or of the mean if there is no anchor."""
    rating_interval: float = Field(default=2, gt=0)
    """Seconds between the arena's checks for new battles."""
    developers_vote: bool = True
    """Whether developers' keys may start battles and vote. Turn it off for a competition."""
    retirement: Literal["on", "dry_run", "off"] = "on"
    """Whether the arena [retires](../how-to/arena.md#retirement) models: `on` or `off`. With `dry_run`, it only logs
    its decisions."""
    keep_top: int = Field(default=5, ge=1)
    """The number of top models to keep. A model that is clearly outside this top is retired."""
    max_battles: int = Field(default=30_000, ge=10)
    """After this many battles, the arena decides a close case by the estimated ratings alone."""
    max_lifetime: float | None = Field(default=None, gt=0)
    """Seconds of serving after which a model is retired. Unset: no limit."""
