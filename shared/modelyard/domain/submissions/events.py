"""The facts of the event log. Each happens at most once to a submission. See docs/reference/events.md."""

import hashlib
import json
from datetime import UTC, datetime
from typing import ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from modelyard.domain.chat.formatter import Formatter
from modelyard.domain.chat.template import ChatTemplate, PromptFormat
from modelyard.domain.evaluations.evaluation import JudgeRef
from modelyard.domain.submissions.cold_start import ColdStart
from modelyard.domain.submissions.model_size import ModelSize
from modelyard.domain.submissions.recipe import ModelKind, Recipe
from modelyard.domain.submissions.submission import (
    ADMIN_FIELDS,
    CALIBRATED_MODES,
    GenerationParams,
    Submission,
    is_none,
)
from modelyard.errors import ModelyardError

ADMIN = "admin"
SCHEMA_VERSION = 2
"""The newest version that this release can work on."""
# The version that brought each later field of `submitted` or of its `generation_params`. An event has the lowest
# version that covers its fields.
_FIELD_VERSIONS = dict.fromkeys(
    ("keep_previous", "artifact_of", "rollback", "dedicated", "adapter_mode", "base_repo", "base_revision"), 2
) | dict.fromkeys(("preset", "chat_template_kwargs", "max_context_tokens", "overflow", "evaluate"), 2)
_FIELD_VERSIONS |= dict.fromkeys(("calibration", "fidelity", "twin_of", "selftest", "tags"), 2)
ADAPTER_VERSION = 2
"""That of an `uploaded` event with an attached adapter. An older worker would serve the base in its place."""
TEMPLATE_VERSION = 2
"""That of an `uploaded` event whose chat template is in use. An older worker would serve the formatter in its place."""


def version_for(recipe: Recipe) -> int:
    """The lowest version whose workers serve the recipe as it is meant."""
    params = [_FIELD_VERSIONS.get(name, 1) for name, value in recipe.generation_params if value is not None]
    return max(*params, TEMPLATE_VERSION if recipe.template_in_use else 1)


class Event(BaseModel):
    model_config = ConfigDict(frozen=True)

    event_name: ClassVar[str]
    schema_version: int = 1

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class LatencyLevel(BaseModel, frozen=True):
    batch_size: int
    throughput: float
    latency_mean: float
    latency_p50: float
    latency_p90: float


class Past(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """What another system recorded about an imported submission. The field names are those of the record."""

    timestamp: datetime | None = None
    model_architecture: str | None = Field(default=None, max_length=256)
    model_num_parameters: int | None = Field(default=None, ge=0, le=10**15)
    gpu_counts: dict[str, int] | None = None
    latencies: list[LatencyLevel] | None = None
    throughput_3p7s: float | None = None
    family_friendly_score: float | None = None
    family_friendly_standard_error: float | None = None
    num_battles: int | None = None
    num_wins: int | None = None
    win_ratio: float | None = None
    celo_rating: float | None = None

    @field_validator("timestamp")
    @classmethod
    def _is_utc_without_a_zone(cls, moment: datetime | None) -> datetime | None:
        if moment and not 1971 <= moment.year <= 9000:
            raise ValueError("should be a date between the years 1971 and 9000")
        return moment and moment.replace(tzinfo=moment.tzinfo or UTC)


class Submitted(Submission, Event):
    model_config = ConfigDict(extra="forbid", frozen=True)

    event_name = "submitted"
    schema_version: int = Field(default=1, ge=1, strict=True)
    developer_uid: str = Field(default=ADMIN, min_length=1, max_length=128)
    request_id: str | None = Field(default=None, min_length=1, max_length=128)
    replay_of: str | None = Field(default=None, max_length=64)
    imported: bool = False
    past: Past | None = None
    max_parameters: int | None = Field(default=None, ge=1)
    """The parameter quota of the API key that submitted the model."""
    on_demand: bool = False
    artifact_of: str | None = Field(default=None, max_length=64)
    """The earlier submission whose stored weights this one serves."""
    rollback: bool = False
    """It also takes over that submission's resolved recipe and its measurements."""
    twin_of: str | None = Field(default=None, max_length=64)
    """The submission whose source this one serves, for as long as a measurement of fidelity needs it."""
    selftest: bool = False
    """`modelyard selftest` made it, and will tear it down."""
    resolved_judge: JudgeRef | None = None
    """What the judge of `evaluate` stood for when the gateway took the submission."""

    @model_validator(mode="after")
    def _overrides_are_the_admins(self) -> Self:
        if self.developer_uid != ADMIN and (given := [name for name in ADMIN_FIELDS if getattr(self, name)]):
            raise ValueError(f"only an admin may set {', '.join(given)}")
        return self

    @property
    def needed_version(self) -> int:
        given = self.model_fields_set | self.generation_params.model_fields_set
        # The calibrated modes came with that field.
        given |= {"calibration"} if self.quantization_mode in CALIBRATED_MODES else set()
        return max((_FIELD_VERSIONS.get(name, 1) for name in given), default=1)

    def encode(self) -> bytes:
        is_later = self.needed_version > self.schema_version
        event = self.model_copy(update={"schema_version": self.needed_version}) if is_later else self
        # Defaults stay out, so that the uploader can tell them from choices and an older worker never meets them.
        return event.model_dump_json(exclude_unset=True).encode()


class ArtifactRef(BaseModel, frozen=True):
    address: str = Field(pattern=r"^[0-9a-f]{16,64}$")
    generation: int = Field(ge=1)

    def __str__(self) -> str:
        return f"{self.address}/{self.generation}"


class Adapter(BaseModel, frozen=True):
    """A LoRA adapter that is stored alone. Engines apply it at run time to the submission's `artifact`."""

    artifact: ArtifactRef
    uri: str
    rank: int = Field(ge=1)
    """The highest rank of any of its layers."""
    parameters: int = Field(ge=0)
    parameters_per_rank: int = Field(ge=0)
    """Of an adapter on every linear layer of the base, which is what vLLM makes room for."""

    @property
    def name(self) -> str:
        """What engines call it. It is made from the content, so that no cache of another adapter is ever reused."""
        return f"lora-{self.artifact.address}-{self.artifact.generation}"


class ServedAs(BaseModel, frozen=True):
    """What was done with a LoRA adapter, and why."""

    mode: Literal["attach", "merge"]
    reason: str


class Calibration(BaseModel, frozen=True):
    """What a calibrated scheme was given."""

    dataset: str | None
    """None for the bundled conversations."""
    digest: str
    conversations: int
    tokens: int
    seed: int
    libraries: str


class Uploaded(Event):
    event_name = "uploaded"
    commit: str | None
    """None for a folder."""
    artifact: ArtifactRef
    artifact_uri: str
    reused: bool
    private: bool = False
    """The model is from a folder, or from a private repo."""
    quantized_copy: str | None = None
    """The operator's quantized copy on the Hub, if one was used instead of the submitted repo."""
    quantization: str
    """What the stored weights are: `none`, one of our schemes, or the method of a checkpoint that came quantized."""
    calibrated_on: Calibration | None = Field(default=None, exclude_if=is_none)
    architecture: str
    kind: ModelKind
    size: ModelSize
    formatter: Formatter
    preamble: str | None = None
    """Set when the formatter is the model's own chat template: the text that opens a chat without a memory."""
    generation_params: GenerationParams
    """With defaults adjusted to the model."""
    reward_model: str | None = None
    """The id of the scorer that was submitted or reused for `reward_repo`."""
    context_limit: int | None = Field(default=None, exclude_if=is_none)
    """The longest context that the model has, if it is known."""
    adapter: Adapter | None = Field(default=None, exclude_if=is_none)
    served_as: ServedAs | None = Field(default=None, exclude_if=is_none)
    base_repo: str | None = Field(default=None, exclude_if=is_none)
    """The base of an adapter, whether that is attached or merged."""
    base_commit: str | None = Field(default=None, exclude_if=is_none)
    source: str | None = Field(default=None, exclude_if=is_none)
    """A hash of the submitted files, with an adapter's base. It is the same however they are quantized and served."""
    chat_template: ChatTemplate | None = Field(default=None, exclude_if=is_none)
    """The model's own, also where the submission chose a formatter."""
    prompt_format: PromptFormat = Field(default="formatter", exclude_if=lambda value: value == "formatter")

    @property
    def has_commits(self) -> bool:
        """Neither the model nor its base is a folder, so the same files can be read again."""
        return bool(self.commit and (self.base_commit or not self.base_repo))

    @property
    def recipe(self) -> Recipe:
        return Recipe(
            self.kind, self.prompt_format, self.formatter, self.preamble, self.chat_template, self.generation_params
        )

    @property
    def fingerprint(self) -> str:
        """Two uploads with the same one have the same weights, and are prompted and sampled alike."""
        recipe = self.model_dump(mode="json", include=set(Recipe._fields))
        described = json.dumps([[ref.address for ref in self.artifacts], recipe], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

    def encode(self) -> bytes:
        needed = max(self.schema_version, version_for(self.recipe), ADAPTER_VERSION if self.adapter else 1)
        return self.model_copy(update={"schema_version": needed}).model_dump_json().encode()

    @property
    def artifacts(self) -> list[ArtifactRef]:
        return [self.artifact, *([self.adapter.artifact] if self.adapter else [])]


class Deployed(Event):
    event_name = "deployed"
    runtime: str
    resource_name: str
    engine: str
    engine_version: str
    gpu_counts: dict[str, int]
    engine_id: str | None = Field(default=None, exclude_if=is_none)
    """Without it, the engine is named by the submission's own id."""
    cold_start: ColdStart | None = Field(default=None, exclude_if=is_none)


class Checked(Event):
    """The stress round that passed. Times are seconds."""

    event_name = "checked"
    requests: int
    failures: int
    percentiles: dict[str, float]
    mean: float
    rounds: int = 1
    adapter_effect: float | None = Field(default=None, exclude_if=is_none)
    """By how much an attached adapter changes a token's log-probability, on average."""


class Profiled(Event):
    event_name = "profiled"
    latencies: list[LatencyLevel] | None = None
    throughput_3p7s: float | None = None
    target_latency: float | None = None
    reason: str | None = None
    """Why there is no `throughput_3p7s`."""
    reused: bool | None = Field(default=None, exclude_if=is_none)
    """It was measured for another submission of the same engine."""
    had_company: bool | None = Field(default=None, exclude_if=is_none)
    """The engine answered other requests meanwhile, so the figures may be too low."""


class FlaggedReply(BaseModel, frozen=True):
    message: str
    """The last user message, which the reply answers."""
    reply: str
    unsafe: float
    """The classifier's probability."""


class Scored(Event):
    event_name = "scored"
    family_friendly_score: float | None = None
    family_friendly_standard_error: float | None = None
    family_friendly_classifier: str | None = None
    family_friendly_set: str | None = None
    family_friendly_replies: int | None = None
    flagged: list[FlaggedReply] = []
    reason: str | None = None
    """Why there is no `family_friendly_score`."""
    perplexity: float | None = None
    perplexity_text: str | None = None
    perplexity_reason: str | None = None
    rejection: str | None = None
    """Which of the operator's limits the model breaks; `deactivated` follows."""
    unchecked: str | None = Field(default=None, exclude_if=is_none)
    """Which of the checker's limits could not be checked. The model is then not promoted."""


class Failed(Event):
    event_name = "failed"
    stage: str = "unknown"
    code: str = "unknown"
    message: str = "The failed event gave no cause."
    hint: str = ""

    @classmethod
    def of(cls, stage: str, error: ModelyardError) -> "Failed":
        # A cause may quote an engine's output; the event has to fit the broker's payload limit.
        return cls(stage=stage, code=error.code, message=error.message[:8000], hint=error.hint[:2000])


class Deactivated(Event):
    event_name = "deactivated"
    by: str | None = None
    reason: str = ""


class TeardownRequested(Event):
    event_name = "teardown_requested"
    by: str = ADMIN
    reason: str = ""


class TornDown(Event):
    event_name = "torndown"
    removed: list[str] = []


EVENTS: dict[str, type[Event]] = {
    event.event_name: event
    for event in (
        Submitted,
        Uploaded,
        Deployed,
        Checked,
        Profiled,
        Scored,
        Failed,
        Deactivated,
        TeardownRequested,
        TornDown,
    )
}
