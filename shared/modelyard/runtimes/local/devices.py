"""Detects this machine's GPUs or main memory, and chooses the engine that suits them."""

import importlib.util
import re
import shlex
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from modelyard.domain.engines.sizing import GPU_SHARE, MIB, Device, EngineName, Hardware
from modelyard.errors import OperatorError
from modelyard.settings import Settings
from modelyard.system import nvidia
from modelyard.system.nvidia import Gpu, Obstacle

_MAIN_MEMORY_SHARE = 0.8


def local_hardware(settings: Settings) -> Hardware:
    """A GPU that is too old is left out. If all are, that is an error, so that no model moves to the CPU unasked."""
    found = nvidia.visible_gpus()
    engine = _choose_engine(settings, bool(found))
    obstacles = {gpu: obstacle for gpu in found if (obstacle := _obstacle(gpu, engine, settings.vllm_command))}
    gpus = [_device(gpu, settings.engine_memory) for gpu in found if gpu not in obstacles]
    if found and not gpus:
        raise OperatorError("gpu_too_old", *obstacles[found[0]])
    total = main_memory()
    memory = settings.engine_memory or int(_MAIN_MEMORY_SHARE * total)
    cpu = Device(id="cpu", name="main memory", memory=memory, total_memory=total)
    prices = {entry.name: entry.price_per_hour for entry in settings.hardware}
    devices = [device.model_copy(update={"price_per_hour": prices.get(device.name)}) for device in gpus or [cpu]]
    return Hardware(engine=engine, devices=devices, attaches_adapters=True, host=socket.gethostname())


def _choose_engine(settings: Settings, has_gpu: bool) -> EngineName:
    has_vllm = importlib.util.find_spec("vllm") is not None
    if settings.engine == "builtin" or (
        settings.engine == "auto" and not (settings.vllm_command or (has_gpu and has_vllm))
    ):
        if importlib.util.find_spec("transformers") is None:
            raise OperatorError(
                "engine_missing", "The built-in engine is not installed.", "Install Modelyard with the `local` extra."
            )
        return "builtin"
    if settings.vllm_command:
        program = next(iter(shlex.split(settings.vllm_command)), "")
        if shutil.which(program) is None:
            message = f"MODELYARD_VLLM_COMMAND starts with {program!r}, which is not an executable program."
            raise OperatorError("engine_missing", message, "Give the program's full path.")
    elif not has_vllm:
        hint = "Install Modelyard with the `gpu` extra, or set MODELYARD_VLLM_COMMAND or MODELYARD_ENGINE=builtin."
        raise OperatorError("engine_missing", "vLLM is not installed.", hint)
    return "vllm"


def unusable_gpus(settings: Settings) -> list[Obstacle]:
    """Why each GPU that the deployer leaves out is left out."""
    gpus = nvidia.visible_gpus()
    engine = _choose_engine(settings, bool(gpus))
    return [obstacle for gpu in gpus if (obstacle := _obstacle(gpu, engine, settings.vllm_command))]


def torch_gpus() -> list[Device]:
    """The GPUs that are not too old for the installed torch."""
    return [_device(gpu, None) for gpu in nvidia.visible_gpus() if not _obstacle(gpu, "builtin", None)]


def _obstacle(gpu: Gpu, engine: EngineName, vllm_command: str | None) -> Obstacle | None:
    """The limits of CUDA 13 do not hold for a build for an earlier CUDA, which a vLLM in another place may be."""
    cuda = _cuda_of_torch()
    if engine == "builtin":
        return nvidia.obstacle_of(gpu) if cuda and cuda >= nvidia.CUDA else None
    program = shutil.which(shlex.split(vllm_command)[0]) if vllm_command else sys.executable
    if Path(str(program)).parent != Path(sys.executable).parent or (cuda and cuda < nvidia.CUDA):
        return None
    return nvidia.obstacle_of(gpu, may_emulate_driver=nvidia.vllm_emulates_driver())


def _cuda_of_torch() -> int | None:
    """The major version, or None without a build for CUDA. The file is read, because importing torch takes seconds."""
    spec = importlib.util.find_spec("torch")
    with suppress(OSError):
        text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
        if version := re.search(r"""(?m)^cuda\b.*= ['"](\d+)""", text):
            return int(version[1])
    return None


def _device(gpu: Gpu, limit: int | None) -> Device:
    total = gpu.mebibytes * MIB if gpu.mebibytes else main_memory()
    return Device(
        id=gpu.uuid,
        name=gpu.name,
        memory=min(limit or int(GPU_SHARE * total), total),
        total_memory=total,
        compute_capability=gpu.capability,
        driver=gpu.driver,
    )


def main_memory() -> int:
    """A container's limit counts, where there is one."""
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)
