"""What the uploader's machine has to quantize with, and which of it engines use too."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from modelyard.domain.engines.sizing import Device, Hardware
from modelyard.runtimes.local.devices import main_memory, torch_gpus
from modelyard.settings import Settings


class Site(NamedTuple):
    """Where quantizing can run."""

    devices: list[Device]
    """GPUs, or else main memory alone."""
    shared: Hardware | None
    """The deployer's hardware if these devices are part of it, so that using one takes a reservation."""

    @property
    def has_gpus(self) -> bool:
        return self.devices[0].is_gpu


class Machine(NamedTuple):
    host: str
    memory: int
    gpus: list[Device]

    def site(self, hardware: Hardware | None) -> Site:
        """On a cluster nothing is shared, because Kubernetes gives the uploader's pod resources of its own."""
        theirs = {device.id: device for device in hardware.devices} if hardware and not hardware.nodes else {}
        if own := [gpu for gpu in self.gpus if gpu.id not in theirs]:
            return Site(own, None)
        if self.gpus:
            return Site([theirs[gpu.id] for gpu in self.gpus], hardware)
        if hardware and "cpu" in theirs and hardware.host == self.host:
            return Site([theirs["cpu"]], hardware)
        return Site([Device(id="cpu", name="main memory", memory=self.memory, total_memory=self.memory)], None)


def detect(settings: Settings) -> Machine:
    return Machine(socket.gethostname(), main_memory(), torch_gpus() if settings.quantize_on == "auto" else [])


def cores() -> int:
    """The cores that this process may use. In a container that is its quota, not the node's count."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, -(-quota // period))
    return count
