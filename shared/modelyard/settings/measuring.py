"""Settings of the profile, the score and fidelity."""

from typing import Self

from pydantic import BaseModel, Field, model_validator


class MeasuringSettings(BaseModel):
    target_latency: float = Field(default=3.7, gt=0, allow_inf_nan=False)
    """The mean latency, in seconds, at which `throughput_3p7s` is measured."""
    profile_seconds: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """The maximum duration of a [profile](../explanation/measuring.md#the-profile), in seconds. 0 skips the profile.
    Unset: 30 on one machine, 120 on a cluster."""
    profile_requests: int = Field(default=2000, ge=1)
    """The maximum number of requests that a profile sends."""
    profile_concurrency: int | None = Field(default=None, ge=1)
    """The maximum number of concurrent requests in a profile. Unset: 64 for `builtin`, 256 for `vllm`."""
    score_seconds: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """Seconds after which the [score](../explanation/measuring.md#the-score) starts no new conversation. 0 skips the
    score and the perplexity. Unset: 30 on one machine, 300 on a cluster."""
    safety_classifier: str | None = Field(default=None, min_length=1)
    """The id or alias of the scorer that decides whether a reply is safe. Unset: the small default classifier."""
    unsafe_labels: list[str] = []
    """The labels of `SAFETY_CLASSIFIER` that mean unsafe."""
    unsafe_threshold: float = Field(default=0.5, gt=0, lt=1)
    """A reply is flagged if its probability of being unsafe is at least this value."""
    min_family_friendly_score: float | None = Field(default=None, ge=0, le=1)
    """A model with a lower family-friendly score is deactivated. Unset: no minimum."""
    max_perplexity: float | None = Field(default=None, ge=1)
    """A model with a higher perplexity is deactivated. Unset: no maximum."""
    max_kl: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """An alias is not moved to a new submission whose [fidelity](../how-to/fidelity.md#hold-back-a-promotion) has a
    higher `kl_mean`, or cannot be measured. Unset: no maximum."""

    @model_validator(mode="after")
    def _a_classifier_has_its_labels(self) -> Self:
        if bool(self.safety_classifier) != bool(self.unsafe_labels):
            raise ValueError("safety_classifier and unsafe_labels go together; set both or neither")
        return self
