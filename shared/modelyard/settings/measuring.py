"""Settings of the profile and the score."""

from typing import Self

from pydantic import BaseModel, Field, model_validator


class MeasuringSettings(BaseModel):
    target_latency: float = Field(
        default=3.7, gt=0, allow_inf_nan=False, description="The mean seconds at which `throughput_3p7s` is taken."
    )
    profile_seconds: float | None = Field(
        default=None,
        ge=0,
        allow_inf_nan=False,
        description="Seconds of load that a [profile](../explanation/measuring.md) may take; 0 skips it. "
        "Unset: 30 on one machine, 120 on a cluster.",
    )
    profile_requests: int = Field(default=2000, ge=1, description="The most requests that a profile sends.")
    profile_concurrency: int | None = Field(
        default=None, ge=1, description="The most that it has in flight. Unset: 64 for `builtin`, 256 for `vllm`."
    )
    score_seconds: float | None = Field(
        default=None,
        ge=0,
        allow_inf_nan=False,
        description="Seconds after which the [score](../explanation/measuring.md) starts no further conversation; "
        "0 skips it and "
        "the perplexity. Unset: 30 on one machine, 300 on a cluster.",
    )
    safety_classifier: str | None = Field(
        default=None, min_length=1, description="The scorer that judges replies. Unset: the small one in the package."
    )
    unsafe_labels: list[str] = Field(default=[], description="Those of that scorer's labels that mean unsafe.")
    unsafe_threshold: float = Field(
        default=0.5, gt=0, lt=1, description="The probability of being unsafe from which a reply is flagged."
    )
    min_family_friendly_score: float | None = Field(
        default=None, ge=0, le=1, description="A model that scores lower is deactivated. Unset: no floor."
    )
    max_perplexity: float | None = Field(
        default=None, ge=1, description="A model with a higher perplexity is deactivated. Unset: no ceiling."
    )

    @model_validator(mode="after")
    def _a_classifier_has_its_labels(self) -> Self:
        if bool(self.safety_classifier) != bool(self.unsafe_labels):
            raise ValueError("safety_classifier and unsafe_labels go together; set both or neither")
        return self
