"""What the deployer and the reaper need of a place where engines run."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from modelyard.domain.events import ArtifactRef
from modelyard.domain.sizing import Hardware
from modelyard.errors import ModelyardError
from modelyard.runtimes.spec import EngineSpec

OnBytes = Callable[[int, int], None]
"""Bytes done and bytes in all; called from any thread."""


class Replica(NamedTuple):
    url: str | None
    """Where it listens, or will once it has loaded. None if it does not run."""
    crash: ModelyardError | None = None
    """Why it ended by itself, with its last output. The error's type says whose fault that was."""


class Runtime(Protocol):
    """Every method may be repeated, and sees only what belongs to this installation."""

    name: str

    async def hardware(self) -> Hardware:
        """Raises OperatorError if engines cannot be run."""

    async def start(self, spec: EngineSpec, on_bytes: OnBytes) -> None:
        """Start the replicas that do not run, and adopt those that do. Does not wait for them to answer."""

    async def observe(self, submission_id: str, replicas: int) -> list[Replica]: ...

    async def last_output(self, submission_id: str) -> str: ...

    async def stop(self, submission_id: str) -> bool:
        """Returns once everything is gone; False if there was nothing."""

    async def submissions(self) -> list[str]:
        """Those of which anything exists, running or not."""

    async def cached(self) -> list[ArtifactRef]: ...

    async def evict(self, artifact: ArtifactRef) -> None: ...
