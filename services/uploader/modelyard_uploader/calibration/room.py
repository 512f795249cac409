"""Estimates what a calibration takes on this uploader, and refuses one that could never fit."""

from modelyard.broker.rpc.inspect import CalibrationCost
from modelyard.domain.engines.sizing import format_bytes
from modelyard.errors import SubmissionError
from modelyard_uploader.calibration.preparation import Prepared
from modelyard_uploader.findings import Contents
from modelyard_uploader.machine import Site, cores
from modelyard_uploader.planning.calibration import seconds_for
from modelyard_uploader.resources import Resources

_OTHERWISE = "Or choose w4a16, which streams, or quantize the model elsewhere and submit the result."


def threads() -> int:
    """One core is left to others. Torch's threads wait for each other, so sharing a core would slow them all."""
    return max(cores() - 1, 1)


async def cost_of(
    resources: Resources, site: Site, scheme: str, contents: Contents, prepared: Prepared
) -> CalibrationCost:
    demand, device = prepared.demand, max(site.devices, key=lambda device: device.memory)
    cost = CalibrationCost(
        device=device.name if device.is_gpu else "cpu",
        memory_bytes=demand.memory(on_gpu=device.is_gpu),
        gpu_bytes=demand.gpu_memory if device.is_gpu else 0,
        scratch_bytes=demand.scratch,
        seconds=await resources.in_thread(
            seconds_for, scheme, contents.shards, prepared.rows, None if device.is_gpu else threads()
        ),
    )
    memory = (await resources.machine()).memory if device.is_gpu else device.memory
    scratch = await resources.in_thread(resources.scratch_space)
    for needed, there, what, remedy in (
        (cost.memory_bytes, memory, "main memory", "Give the uploader more memory."),
        (cost.gpu_bytes, device.memory, "GPU memory", "Use a larger GPU, or set MODELYARD_QUANTIZE_ON=cpu."),
        (cost.scratch_bytes, scratch, "scratch space", "Free space in MODELYARD_SCRATCH_DIR."),
    ):
        if needed > there:
            message = f"{scheme} needs {format_bytes(needed)} of {what}, and the uploader has {format_bytes(there)}."
            raise SubmissionError("calibration_too_big", message, f"{remedy} {_OTHERWISE}")
    return cost
