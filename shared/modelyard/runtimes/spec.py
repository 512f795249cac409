"""What to run for one submission, in terms that every runtime understands."""

from pydantic import BaseModel

from modelyard.domain.events import ArtifactRef, ModelKind
from modelyard.domain.sizing import Device, EngineName


class EngineSpec(BaseModel, frozen=True):
    submission_id: str
    """Also the name that the engine serves the model under."""
    engine: EngineName
    artifact: ArtifactRef
    kind: ModelKind
    quantization: str
    context_length: int
    best_of: int
    memory: int
    """Bytes reserved on each device."""
    kv_cache: int
    """The part of `memory` that is for the KV cache."""
    replicas: list[list[Device]]
    """The devices of each replica; more than one means tensor parallelism."""
