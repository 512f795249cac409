"""Lists NVIDIA GPUs, and tells whether CUDA 13 runs on them. The pinned vLLM and torch are built for CUDA 13.

It imports only the standard library, because `make demo` runs this file before it installs gigabytes of packages.
"""

import csv
import os
import shutil
import subprocess
import sys
from typing import NamedTuple

CUDA = 13
LEAST_DRIVER = 580
LEAST_CAPABILITY = 7.5

_WITHOUT_GPUS = 'To run on the CPU instead, set CUDA_VISIBLE_DEVICES="".'
UPGRADE_DRIVER = f"Upgrade the driver to version {LEAST_DRIVER} or later, and restart the machine. {_WITHOUT_GPUS}"


class Gpu(NamedTuple):
    number: str
    uuid: str
    name: str
    mebibytes: int | None
    """None for a GPU that shares main memory."""
    capability: float | None
    driver: str | None


class Obstacle(NamedTuple):
    message: str
    hint: str


def visible_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES allows."""
    # Old drivers do not know `compute_cap`, and refuse the whole query. `pstate`, which is no number, takes its column.
    rows = _query("compute_cap") or _query("pstate")
    gpus = [
        Gpu(
            index,
            uuid,
            name,
            int(mebibytes) if mebibytes.isdigit() else None,
            float(capability) if capability[:1].isdigit() else None,
            driver if driver[:1].isdigit() else None,
        )
        for index, uuid, name, mebibytes, capability, driver in rows
    ]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    names = [name.strip() for name in visible.split(",")]
    prefixes = tuple(name for name in names if name.startswith("GPU-"))
    return [gpu for gpu in gpus if gpu.number in names or gpu.uuid.startswith(prefixes)]


def obstacle_of(gpu: Gpu, *, may_emulate_driver: bool = False) -> Obstacle | None:
    """The card comes first, because no driver helps an old one."""
    if gpu.capability and gpu.capability < LEAST_CAPABILITY:
        return Obstacle(
            f"{gpu.name} has compute capability {gpu.capability}, and CUDA {CUDA} needs {LEAST_CAPABILITY} or higher.",
            f"Use a newer GPU: a T4, an RTX 20 series card, or any later one. {_WITHOUT_GPUS}",
        )
    if gpu.driver and int(gpu.driver.partition(".")[0]) < LEAST_DRIVER and not may_emulate_driver:
        return Obstacle(
            f"The NVIDIA driver is version {gpu.driver}, and CUDA {CUDA} needs {LEAST_DRIVER} or later.",
            UPGRADE_DRIVER,
        )
    return None


def vllm_emulates_driver() -> bool:
    """With NVIDIA's forward compatibility libraries, vLLM runs on a data center GPU that has an older driver."""
    return os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true")


def _query(fifth: str) -> list[list[str]]:
    if shutil.which("nvidia-smi") is None:
        return []
    fields = f"index,uuid,name,memory.total,{fifth},driver_version"
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    answer = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    # It is often installed where there is no GPU or no driver.
    return [] if answer.returncode else list(csv.reader(answer.stdout.strip().splitlines(), skipinitialspace=True))


if __name__ == "__main__":
    _found = [obstacle_of(gpu, may_emulate_driver=vllm_emulates_driver()) for gpu in visible_gpus()]
    if _found and all(_found) and (_first := _found[0]):
        sys.exit(f"vLLM cannot run on this machine. {_first.message}\n{_first.hint}")
