"""The record: all that is known about a submission, as the API gives it. What is unknown is null."""

from datetime import date, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from modelyard.domain.chat.formatter import Formatter
from modelyard.domain.chat.template import PromptFormat
from modelyard.domain.evaluations.fidelity import Fidelity
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.cold_start import ColdStart
from modelyard.domain.submissions.events import Calibration, Checked, Failed, LatencyLevel, ServedAs
from modelyard.domain.submissions.recipe import Feature
from modelyard.domain.submissions.submission import GenerationParams

Status = Literal["pending", "deployed", "inactive", "failed", "torndown"]
EngineState = Literal["starting", "awake", "asleep"]
Activity = Literal[
    "queued",
    "inspecting",
    "uploading",
    "waiting",
    "deploying",
    "checking",
    "profiling",
    "scoring",
    "comparing",
    "serving",
    "stopping",
    "stopped",
]


class Progress(BaseModel, frozen=True):
    """What a stage last said that it was doing."""

    worker_stage: str
    activity: Activity
    detail: str = ""
    done: int | None = None
    total: int | None = None
    unit: Literal["bytes", "requests"] = "bytes"


class LogLine(BaseModel, frozen=True):
    sequence: int
    timestamp: datetime
    level: str
    entry: str


class EventTime(BaseModel, frozen=True):
    event: str
    timestamp: datetime


class ArtifactUse(BaseModel, frozen=True):
    uri: str
    reused: bool
    quantized_copy: str | None = None
    adapter_uri: str | None = None


class Record(BaseModel):
    submission_id: str
    status: Status
    stage: Activity
    progress: Progress | None = None
    error: Failed | None = None
    alert: Problem | None = None
    pinned: bool = False
    aliases: list[str] | None = None
    evaluation_id: str | None = None
    deactivated_by: str | None = None
    deactivation_reason: str | None = None
    torn_down_by: str | None = None
    teardown_reason: str | None = None
    timestamp: datetime
    us_pacific_date: date
    developer_uid: str | None = None
    is_internal_developer: bool | None = None
    replay_of: str | None = None
    twin_of: str | None = None
    private: bool = False
    imported: bool = False

    model_repo: str | None = None
    revision: str | None = None
    commit: str | None = None
    base_repo: str | None = None
    base_revision: str | None = None
    base_commit: str | None = None
    source_digest: str | None = None
    model_name: str | None = None
    tags: dict[str, str] | None = None
    display_name: str | None = None
    language_model: str | None = None
    model_group: str | None = None
    submission_type: str = "basic"
    ranking_group: str = "single"
    reward_model: str | None = None
    reward_repo: str | None = None
    reward_formatter: Formatter | str | None = None
    scorer: str | None = None
    replicas: int | None = None
    dedicated: bool | None = None
    hardware: str | None = None
    engine_image: str | None = None
    engine_args: list[str] | None = None
    formatter: Formatter | str | None = None
    prompt_format: PromptFormat | None = None
    template_digest: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    preset: str | None = None
    generation_params: GenerationParams | None = None
    best_of: int | None = None
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    quantization_mode: str | None = None
    calibration: str | None = None
    adapter_mode: str | None = None

    served_as: ServedAs | None = None
    quantization: str | None = None
    calibrated_on: Calibration | None = None
    model_kind: str | None = None
    supports: list[Feature] | None = None
    model_architecture: str | None = None
    model_num_parameters: int | None = None
    model_size: str | None = None
    artifact: ArtifactUse | None = None
    engine: str | None = None
    engine_id: str | None = None
    engine_state: EngineState | None = None
    gpu_seconds: float | None = None
    engine_seconds: float | None = None
    ready_replicas: int | None = None
    gpu_counts: dict[str, int] | None = None
    cold_start: ColdStart | None = None
    stress: Checked | None = None

    latencies: list[LatencyLevel] | None = None
    throughput_3p7s: float | None = None
    throughput_at_least: float | None = None
    target_latency: float | None = None
    throughput_reason: str | None = None
    profile_reused: bool | None = None
    profile_had_company: bool | None = None
    family_friendly_score: float | None = None
    family_friendly_standard_error: float | None = None
    family_friendly_interval: list[float] | None = None
    family_friendly_classifier: str | None = None
    family_friendly_set: str | None = None
    family_friendly_replies: int | None = None
    family_friendly_reason: str | None = None
    perplexity: float | None = None
    perplexity_text: str | None = None
    perplexity_reason: str | None = None
    fidelity: Fidelity | None = None
    fidelity_reason: str | None = None
    num_battles: int | None = None
    num_wins: int | None = None
    num_ties: int | None = None
    win_ratio: float | None = None
    celo_rating: float | None = None
    celo_interval: list[float] | None = None
    celo_reason: str | None = None

    events: list[EventTime] = Field(default_factory=list)
    logs: list[LogLine] = Field(default_factory=list)
