"""The interface that the deployer and the reaper use to run engines, on one machine or on a cluster."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from modelyard.domain.engines.sizing import Hardware
from modelyard.domain.submissions.cold_start import ColdStart
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.errors import ModelyardError
from modelyard.runtimes.spec import EngineSpec

OnBytes = Callable[[int, int], None]
"""Bytes done and bytes in all; called from any thread."""


class Crash(NamedTuple):
    at: float
    error: ModelyardError
    """With the engine's last output. The error's type says whose fault it was."""


class EngineStatus(NamedTuple):
    """An engine's replicas at one moment."""

    intact: bool
    """Everything that `start` creates exists, for the requested number of replicas."""
    urls: tuple[str, ...] = ()
    """The URLs at which the engines may answer."""
    up: int = 0
    """The number of replicas behind those URLs."""
    launched: bool = False
    """An engine's own program has been started."""
    crashes: tuple[Crash, ...] = ()
    """The last crash of each replica that has not recovered."""
    blocker: ModelyardError | None = None
    """Why a replica will not come up, however long one waits."""
    waiting: str | None = None
    """Why a replica is waiting for a node or for quota."""
    doing: str = "starting the engine"
    leaving: tuple[str, ...] = ()
    """The URLs of replicas that still run, but are no longer wanted."""
    service_url: str | None = None
    """On a cluster, one address for all replicas. Format 1 published this instead of the pods' addresses."""


class Runtime(Protocol):
    """Every method is idempotent, and sees only what belongs to this installation."""

    name: str

    async def hardware(self) -> Hardware:
        """Raises OperatorError if engines cannot be run."""

    def resource_name(self, engine_id: str) -> str: ...

    async def start(self, spec: EngineSpec, on_bytes: OnBytes) -> None:
        """Start missing replicas, and let extra ones leave. Does not wait for an answer."""

    async def fetch_adapter(self, engine_id: str, url: str, adapter: ArtifactRef) -> str:
        """Brings an adapter's files to the replica at `url`, and returns the folder in which that replica sees them."""

    async def observe(self, engine_id: str, replicas: int) -> EngineStatus: ...

    async def changed(self, timeout: float) -> None:
        """Returns when it is worth observing again."""

    async def last_output(self, engine_id: str) -> str: ...

    async def cold_start(self, engine_id: str, url: str) -> ColdStart:
        """Of a replica that has just given its first answer."""

    async def stop(self, engine_id: str) -> bool:
        """Returns once everything is gone; False if there was nothing."""

    async def stop_replica(self, engine_id: str, url: str, *, is_hung: bool) -> None:
        """Ends a replica that is leaving and has drained, or kills one that hangs."""

    async def cpu_seconds(self, engine_id: str, url: str) -> float | None:
        """The processor time that a replica has used, if the runtime can tell."""

    async def memory_used(self, engine_id: str, url: str, *, on_gpu: bool) -> int | None:
        """The bytes that a replica holds, if the runtime can tell."""

    async def engines(self) -> list[str]:
        """The engines that have any resources here, running or not."""

    async def cached(self) -> list[ArtifactRef]: ...

    async def evict(self, artifact: ArtifactRef) -> None: ...

    async def close(self) -> None:
        """Release the runtime's connections. Engines keep running."""
