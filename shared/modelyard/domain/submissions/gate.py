"""What a submission has to show against the model that its alias names, before the alias moves to it."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from modelyard.domain.evaluations.evaluation import Requirement


class Gate(BaseModel, frozen=True, extra="forbid", str_strip_whitespace=True):
    dataset: str = Field(min_length=1, max_length=1024)
    require: Literal["better", "not-worse"] = "better"
    margin: float | None = Field(default=None, ge=0, le=0.5, allow_inf_nan=False)
    judge: str | None = Field(default=None, min_length=1, max_length=256)
    criteria: str | None = Field(default=None, max_length=4000)

    @property
    def requirement(self) -> Requirement:
        return Requirement(kind=self.require, **({} if self.margin is None else {"margin": self.margin}))

    @field_validator("require", mode="before")
    @classmethod
    def _null_is_the_default(cls, kind: Any) -> Any:
        return "better" if kind is None else kind

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.margin is not None and self.require != "not-worse":
            raise ValueError("has a margin, which says how much worse will do, so it needs require: not-worse")
        return self
