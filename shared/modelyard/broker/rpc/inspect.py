"""What the gateway asks an uploader, and hears back, when a model is inspected without being submitted."""

from typing import Any

from pydantic import BaseModel

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.formatter import Formatter
from modelyard.domain.chat.template import PromptFormat
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.events import Calibration, ServedAs, Submitted
from modelyard.domain.submissions.recipe import Feature, ModelKind
from modelyard.domain.submissions.submission import GenerationParams

INSPECT_SUBJECT = "modelyard_inspect"


class InspectRequest(BaseModel, frozen=True):
    """Travels by request-reply and is stored nowhere. Dump it with `exclude_unset`."""

    submission: Submitted
    hf_auth_token: str | None = None
    manifest_for: str | None = None
    """The id to render the Kubernetes objects for, if they are wanted."""
    preview: Conversation | None = None
    """A chat whose prompt is wanted."""
    wants_fingerprint: bool = False
    """It takes hashing a folder's files."""


class CalibrationCost(BaseModel, frozen=True):
    """Estimates, for the uploader that answered."""

    device: str
    """The name of a GPU, or `cpu`."""
    memory_bytes: int
    gpu_bytes: int
    scratch_bytes: int
    seconds: int


class PlanSummary(BaseModel, frozen=True):
    commit: str | None
    architecture: str
    kind: ModelKind
    parameters: int
    quantization: str
    quantized_copy: str | None = None
    calibrated_on: Calibration | None = None
    calibration_cost: CalibrationCost | None = None
    """None also if the calibrated artifact is stored already."""
    reused: bool
    """The artifact is stored already, so that no weights would move."""
    download_bytes: int
    weight_bytes: int
    kv_cache_bytes: int
    adapter_bytes: int | None = None
    """The engine's slots for adapters."""
    reserved_bytes: int | None = None
    """All that one replica reserves, over all its devices. None while no deployer has said what hardware there is."""
    served_as: ServedAs | None = None
    base_repo: str | None = None
    base_commit: str | None = None
    gpus: int | None
    """0 on a CPU; None while no deployer has said what hardware there is."""
    hardware: str | None = None
    """On a cluster, the kind of node."""
    formatter: Formatter
    prompt_format: PromptFormat = "formatter"
    supports: list[Feature] = []
    generation_params: GenerationParams
    notes: list[str] = []
    """Decisions worth knowing, such as a lowered default or files left behind."""


class Preview(BaseModel, frozen=True):
    """The exact prompt that a chat would get."""

    model_input: str
    tokens: list[int]
    dropped_input_tokens: int


class Verdict(BaseModel, frozen=True):
    accepted: bool
    error: Problem | None = None
    plan: PlanSummary | None = None
    manifest: list[dict[str, Any]] | None = None
    preview: Preview | None = None


class InspectAnswer(Verdict, frozen=True):
    fingerprint: str | None = None
    """That of the `uploaded` event that the submission would get."""
