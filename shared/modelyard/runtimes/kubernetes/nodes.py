"""Converts the operator's hardware list into the `Hardware` that engine sizing uses."""

from pydantic import ByteSize

from modelyard.domain.engines.sizing import GIB, GPU_SHARE, Device, EngineName, Hardware
from modelyard.runtimes.kubernetes.old_gpus import require_a_new_enough_node
from modelyard.settings import Settings
from modelyard.settings.cluster import HardwareEntry

# What an L4 or an A10G reports, the smallest cards in common use for serving.
_ANY_GPU = HardwareEntry(
    name="NVIDIA GPU",
    memory=ByteSize(22 * GIB),
    tolerations=[{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
)


def entries(settings: Settings) -> dict[str, HardwareEntry]:
    return {entry.name: entry for entry in settings.hardware or [_ANY_GPU]}


def cluster_hardware(settings: Settings) -> Hardware:
    require_a_new_enough_node(settings)
    engine: EngineName = "builtin" if settings.engine == "builtin" else "vllm"
    attaches = bool(settings.fetch_image)
    nodes = [
        Hardware(engine=engine, name=name, devices=_devices(entry), attaches_adapters=attaches)
        for name, entry in entries(settings).items()
    ]
    return Hardware(engine=engine, devices=[], nodes=nodes, attaches_adapters=attaches)


def _devices(entry: HardwareEntry) -> list[Device]:
    if not entry.gpus:
        return [
            Device(
                id="cpu",
                name=entry.name,
                memory=entry.memory,
                total_memory=entry.memory,
                price_per_hour=entry.price_per_hour,
            )
        ]
    return [
        Device(
            id=str(number),
            name=entry.name,
            memory=int(GPU_SHARE * entry.memory),
            total_memory=entry.memory,
            compute_capability=entry.compute_capability,
            price_per_hour=entry.price_per_hour,
        )
        for number in range(entry.gpus)
    ]
