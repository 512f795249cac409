"""What to run for one engine, in terms that every runtime understands."""

from pydantic import BaseModel

from modelyard.domain.engines.blocks import blocks_of
from modelyard.domain.engines.engine import Setup
from modelyard.domain.engines.sizing import Device, EngineName, Fit
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.domain.submissions.recipe import ModelKind

# Loading at 50 MB/s, which a busy store may fall to.
_SECONDS_PER_BYTE = 20 / 1e9


class EngineSpec(BaseModel, frozen=True):
    engine_id: str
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
    sequence_cache: int = 0
    """The least that a running sequence takes of that cache, if the model has recurrent layers."""
    replicas: list[list[Device]]
    """The devices of each replica; more than one means tensor parallelism."""
    weight_bytes: int = 0
    node: str | None = None
    """On a cluster, the name of the kind of node."""
    image: str | None = None
    arguments: list[str] = []
    is_restart: bool = False
    """The engine has run before, so a complete local copy of its artifact is used without asking the store."""

    adapter_rank: int | None = None
    """If set, the engine loads LoRA adapters of up to this rank at run time."""

    @classmethod
    def of(cls, engine_id: str, setup: Setup, fit: Fit, replicas: list[list[Device]]) -> "EngineSpec":
        blocks = blocks_of(setup.size, max(fit.need.devices, 1))
        return cls(
            engine_id=engine_id,
            engine=fit.hardware.engine,
            artifact=setup.artifact,
            kind=setup.kind,
            quantization=setup.quantization,
            context_length=setup.context_length,
            best_of=setup.params.best_of,
            memory=fit.need.memory,
            kv_cache=fit.need.kv_cache,
            sequence_cache=blocks.least_per_sequence if blocks else 0,
            replicas=replicas,
            weight_bytes=setup.size.weight_bytes,
            node=fit.hardware.name,
            image=setup.image,
            arguments=setup.arguments,
            adapter_rank=setup.adapter_rank,
        )

    def deadline(self, start_timeout: float) -> float:
        """Seconds within which the engine has to give its first answer."""
        return start_timeout + self.weight_bytes * _SECONDS_PER_BYTE
