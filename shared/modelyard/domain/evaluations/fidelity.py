"""How closely a served model follows its source, and the measurement that finds out."""

from datetime import datetime

from pydantic import BaseModel

from modelyard.domain.evaluations.evaluation import EvaluationProgress, EvaluationStatus
from modelyard.domain.problem import Problem

USUAL_KL = {"unquantized": 0.01, "8-bit": 0.1, "4-bit": 0.7}
"""Rules of thumb for the highest `kl_mean` without a fault. They leave room for small models, which lose the most."""


def kind_of_weights(quantization: str) -> str | None:
    """A key of `USUAL_KL`, or None if the scheme's name does not give its bits."""
    if quantization == "none":
        return "unquantized"
    return next((f"{bits}-bit" for bits in "48" if bits in quantization), None)


class Fidelity(BaseModel, frozen=True):
    kl_mean: float
    """The KL divergence from the source's next-token distribution to the served one, in nats, averaged over tokens."""
    kl_standard_error: float | None
    """Of `kl_mean`. Null for a single token."""
    kl_p99: float
    same_top_token: float
    """The share of the tokens at which both have the same likeliest token."""
    perplexity_ratio: float
    """The served model's perplexity, divided by its source's."""
    tokens: int
    dataset: str
    summary: str
    """The figures in words, and how to read them."""


class Measurement(BaseModel, frozen=True):
    """A submission's latest measurement of fidelity."""

    submission_id: str
    dataset: str
    developer_uid: str
    """The dataset's owner."""
    created: datetime
    is_automatic: bool = False
    """The submission or the operator's limit asks for it, and it is not `serving` until this has ended."""
    max_kl: float | None = None
    """The checker's limit for its promotion, which holds even if the reaper has none."""

    status: EvaluationStatus = "pending"
    progress: EvaluationProgress = EvaluationProgress()
    twin: str | None = None
    """The submission that serves the source, for as long as this measurement needs it."""
    lacks_room_since: float | None = None
    error: Problem | None = None
    fidelity: Fidelity | None = None
    """Until this measurement is done, the result of the one before."""

    @property
    def is_open(self) -> bool:
        return self.status in ("pending", "running")

    @property
    def reason(self) -> str | None:
        """Why it has no result of its own."""
        if self.is_open:
            return f"It is being measured. {self.progress.detail}".strip()
        if self.status == "cancelled":
            return "The measurement was cancelled."
        return self.error.message if self.error else None
