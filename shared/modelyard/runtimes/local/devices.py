"""Detects this machine's GPUs or main memory, and chooses the engine that suits them."""

import csv
import importlib.util
import os
import shlex
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from modelyard.domain.engines.sizing import GPU_SHARE, MIB, Device, EngineName, Hardware
from modelyard.errors import OperatorError
from modelyard.settings import Settings

_MAIN_MEMORY_SHARE = 0.8


def local_hardware(settings: Settings) -> Hardware:
    gpus = nvidia_gpus(settings.engine_memory)
    total = main_memory()
    memory = settings.engine_memory or int(_MAIN_MEMORY_SHARE * total)
    cpu = Device(id="cpu", name="main memory", memory=memory, total_memory=total)
    prices = {entry.name: entry.price_per_hour for entry in settings.hardware}
    devices = [device.model_copy(update={"price_per_hour": prices.get(device.name)}) for device in gpus or [cpu]]
    engine = _choose_engine(settings, bool(gpus))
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


def nvidia_gpus(limit: int | None) -> list[Device]:
    if shutil.which("nvidia-smi") is None:
        return []
    fields = "index,uuid,name,memory.total,compute_cap,driver_version"
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    # It is often installed where there is no GPU or no driver.
    if answer.returncode:
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = None if visible is None else [name.strip() for name in visible.split(",")]
    gpus = []
    for row in csv.reader(answer.stdout.strip().splitlines(), skipinitialspace=True):
        index, uuid, name, mebibytes, capability, driver = row
        if names is None or any(one == index or (one.startswith("GPU-") and uuid.startswith(one)) for one in names):
            # A GPU that shares main memory reports none of its own.
            total = int(mebibytes) * MIB if mebibytes.isdigit() else main_memory()
            gpus.append(
                Device(
                    id=uuid,
                    name=name,
                    memory=min(limit or int(GPU_SHARE * total), total),
                    total_memory=total,
                    compute_capability=float(capability) if capability[:1].isdigit() else None,
                    driver=driver if driver[:1].isdigit() else None,
                )
            )
    return gpus


def main_memory() -> int:
    """A container's limit counts, where there is one."""
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)
