"""What the gateway asks a deployer about one engine, and what it hears back."""

from pydantic import BaseModel, TypeAdapter

from modelyard.domain.engines.sizing import Device
from modelyard.domain.problem import Problem

ENGINE_SUBJECT = "modelyard_engine"


class EngineRequest(BaseModel, frozen=True):
    engine_id: str
    sleep: bool = False
    """Put it to sleep, once it has been measured."""


class EngineReport(BaseModel, frozen=True):
    """The devices and the memory are those of the engine's first replica. A sleeping engine has none."""

    runtime: str
    versions: dict[str, str]
    """Of NATS, and of the deployer's system and packages."""
    devices: list[Device] = []
    reserved_bytes: int | None = None
    used_bytes: int | None = None
    """None also in a pod, and where the driver does not say which process holds a GPU's memory."""


EngineAnswer = TypeAdapter[EngineReport | Problem](EngineReport | Problem)
