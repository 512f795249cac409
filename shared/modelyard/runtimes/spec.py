"""What to run for one submission, in terms that every runtime understands."""

from pydantic import BaseModel

from modelyard.domain.engines.sizing import Device, EngineName, Fit
from modelyard.domain.submissions.events import ArtifactRef, ModelKind, Uploaded
from modelyard.domain.submissions.submission import Submission

# Loading at 50 MB/s, which a busy store may fall to.
_SECONDS_PER_BYTE = 20 / 1e9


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
    weight_bytes: int = 0
    node: str | None = None
    """On a cluster, the name of the kind of node."""
    image: str | None = None
    arguments: list[str] = []
    is_restart: bool = False
    """The submission was deployed before, so a complete local copy of its artifact is used without asking the store."""

    @classmethod
    def of(
        cls, submission_id: str, asked: Submission, uploaded: Uploaded, fit: Fit, replicas: list[list[Device]]
    ) -> "EngineSpec":
        return cls(
            submission_id=submission_id,
            engine=fit.hardware.engine,
            artifact=uploaded.artifact,
            kind=uploaded.kind,
            quantization=uploaded.quantization,
            context_length=uploaded.generation_params.context_length,
            best_of=uploaded.generation_params.best_of,
            memory=fit.need.memory,
            kv_cache=fit.need.kv_cache,
            replicas=replicas,
            weight_bytes=uploaded.size.weight_bytes,
            node=fit.hardware.name,
            image=asked.engine_image,
            arguments=asked.engine_args or [],
        )

    def deadline(self, start_timeout: float) -> float:
        """Seconds within which the engine has to give its first answer."""
        return start_timeout + self.weight_bytes * _SECONDS_PER_BYTE
