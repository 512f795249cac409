"""Chooses the device and the dtype that the model runs with."""

import logging
import shutil
import subprocess

import torch

from modelyard.domain.vllm_release import WITHOUT_FLOAT16

log = logging.getLogger(__name__)


def choose_device() -> torch.device:
    if torch.cuda.is_available():
        device = torch.device("cuda")
    else:
        device = torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    if gpu := _nvidia_gpu():
        log.warning(
            "This machine has an NVIDIA GPU (%s) that could be running vLLM, which is much faster than the built-in "
            "engine. Install Modelyard's `gpu` extra, and leave MODELYARD_ENGINE unset.",
            gpu,
        )
    return device


def choose_dtype(device: torch.device, model_type: str, stored: torch.dtype | None, quantized: bool) -> torch.dtype:
    if device.type == "cpu":
        # Quantized weights have already lost more than bfloat16 drops, and it halves the memory that each step reads.
        return torch.bfloat16 if quantized and torch.cpu._is_avx512_bf16_supported() else torch.float32
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = torch.backends.mps.is_macos_or_newer(14, 0)
    if model_type in WITHOUT_FLOAT16:
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return torch.bfloat16 if has_bfloat16 and stored != torch.float16 else torch.float16


def _nvidia_gpu() -> str | None:
    """Asks the driver, because a CPU build of torch sees no GPU."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return None
    command = [program, "--query-gpu=name", "--format=csv,noheader"]
    try:
        names = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return names.strip().partition("\n")[0]
