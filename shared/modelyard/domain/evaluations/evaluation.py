"""An evaluation: what was asked, how far it is, and its result."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from modelyard.domain.evaluations.dataset import BUNDLED, Dataset
from modelyard.domain.problem import Problem

MAX_CANDIDATES = 64
EvaluationStatus = Literal["pending", "running", "done", "failed", "cancelled"]
JudgeKind = Literal["likelihood", "scorer", "chat", "external"]
Name = Annotated[str, Field(min_length=1, max_length=256)]


class NewEvaluation(BaseModel, frozen=True, extra="forbid"):
    dataset: Name = BUNDLED
    models: list[Name] = Field(min_length=1, max_length=MAX_CANDIDATES, description="Ids or aliases.")
    baseline: Name | None = Field(default=None, description="An id or an alias. The default is the first model.")
    judge: Name | None = Field(default=None, description="A scorer, a chat model or an external judge.")
    criteria: str | None = Field(default=None, max_length=4000, description="What a chat judge looks for.")
    all: bool = Field(default=False, description="Judge every example, and drop no candidate early.")
    tolerance: float = Field(default=0.02, ge=0, le=0.5, description="A lead in win rate that is too small to matter.")


class JudgeRef(BaseModel, frozen=True):
    kind: JudgeKind
    name: str | None = None
    """A submission's id, or the name of an external judge."""
    url: str | None = None
    model: str | None = None
    """What an external judge was when it was named. The conversations are sent to nothing else."""


class ModelResult(BaseModel, frozen=True):
    """Rates and shares are from 0 to 1."""

    rank: int
    examples: int
    """How many it was compared on."""
    tried: int = 0
    """How many it was given, from the first. Some may have given no reply or no verdict."""
    win_rate: float | None
    """Against the baseline."""
    win_rate_interval: tuple[float, float] | None
    length_controlled_win_rate: float | None
    bits_per_byte: float | None
    behind: list[str] = []
    """The models that are clearly better."""
    dropped_early: bool = False
    mean_length: float | None = None
    """Of a reply, in characters."""
    empty: float | None = None
    cut_off: float | None = None
    repetitive: float | None = None
    unanswered: int = 0
    unreadable_verdicts: int = 0
    kl_mean: float | None = None
    """From its fidelity. The gateway fills it in, so it may come after the evaluation has ended."""


class Result(BaseModel, frozen=True):
    winner: str | None
    conclusion: str
    """A sentence that names the winner, or says why there is none."""
    models: dict[str, ModelResult]
    """By id, the best first. The baseline is one of them."""
    first_position_rate: float | None = None
    """How often a chat judge preferred the reply that it saw first."""
    judgments: int = 0
    notes: list[str] = []


class Requirement(BaseModel, frozen=True, extra="forbid"):
    """What the one candidate has to show against the baseline."""

    kind: Literal["better", "not-worse"] = "better"
    margin: float = Field(default=0.05, ge=0, le=0.5, description="How far below a win rate of 0.5 is not worse.")


class EvaluationProgress(BaseModel, frozen=True):
    detail: str = ""
    """What it is doing or waiting for."""
    done: int = 0
    total: int = 0
    """In examples. It may stop before that."""


class Evaluation(BaseModel, frozen=True):
    evaluation_id: str
    developer_uid: str
    created: datetime
    dataset: Dataset
    models: list[str]
    """Ids, with the baseline among them."""
    baseline: str
    baseline_is_candidate: bool = False
    """It was also given as one of the models to choose from."""
    judge: JudgeRef
    criteria: str | None = None
    all: bool = False
    tolerance: float = 0.02
    requirement: Requirement | None = None

    status: EvaluationStatus = "pending"
    progress: EvaluationProgress = EvaluationProgress()
    ended: datetime | None = None
    error: Problem | None = None
    result: Result | None = None
    """So far, while it runs."""
    requirement_met: bool | None = None
    addresses: dict[str, str] = {}
    """For each model, the address of what made its replies."""
    judge_address: str | None = None

    @property
    def is_open(self) -> bool:
        return self.status in ("pending", "running")
