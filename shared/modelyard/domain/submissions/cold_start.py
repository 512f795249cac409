"""How long one replica of an engine took to start."""

from pydantic import BaseModel, field_validator


class ColdStart(BaseModel, frozen=True):
    """Seconds, or null where unknown."""

    fetching: float | None = None
    """Copying the artifact to the engine's disk. Weights that are streamed count as loading."""
    loading: float | None = None
    compiling: float | None = None
    warming_up: float | None = None
    total: float | None = None
    """It also covers what is in no part, such as pulling an image and importing libraries."""

    @field_validator("*")
    @classmethod
    def _rounded(cls, seconds: float | None) -> float | None:
        return None if seconds is None else round(max(seconds, 0.0), 2)

    @property
    def parts(self) -> str:
        """For people: `fetching 1.2 s, loading 3.0 s`."""
        known = self.model_dump(exclude={"total"}, exclude_none=True)
        return ", ".join(f"{name.replace('_', ' ')} {seconds:.1f} s" for name, seconds in known.items())
