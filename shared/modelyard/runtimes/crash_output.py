"""Extracts the cause of a crash from an engine's output."""

import re

from modelyard.domain import vllm_release
from modelyard.errors import ModelyardError, OperatorError, SubmissionError, TransientError
from modelyard.system.nvidia import UPGRADE_DRIVER

_LINES = 25
_ERROR = re.compile(r"\w(Error|Exception): ")
# vLLM's warnings quote errors that have not happened.
_REMARK = re.compile(r"\b(WARNING|INFO)\b")
_NO_GPU = re.compile(
    r"Error.*(No CUDA GPUs are available|Found no NVIDIA driver|library version mismatch"
    r"|Failed to infer device type|Unsupported device type)"
)
OLD_DRIVER = re.compile(
    r"driver on your system is too old|driver version is insufficient|forward compatibility was attempted"
    r"|PTX was compiled with an unsupported toolchain"
)
_OUT_OF_MEMORY = re.compile(
    r"OutOfMemoryError|CUDA (error: )?out of memory|Error: .*([Oo]ut of memory|can't allocate memory|_ALLOC_FAILED)"
    r"|No available memory for the cache blocks|To serve at least one request|not enough GPU memory"
    r"|exceeds available Mamba cache blocks"
)
# The engine has asked only for what was reserved for it.
_MEMORY_TAKEN = re.compile(r"(Free memory on device|Available memory on node) .* is less than")
_BAD_FLAG = re.compile(r": error: (unrecognized arguments|argument -|ambiguous option)")


def gpu_unavailable(message: str) -> OperatorError:
    hint = 'Fix the NVIDIA driver until `nvidia-smi` lists the GPUs. To do without them, set CUDA_VISIBLE_DEVICES="".'
    return OperatorError("gpu_unavailable", message, hint)


def engine_killed(message: str) -> TransientError:
    hint = "Another process may be using the memory. MODELYARD_ENGINE_MEMORY sets how much engines may use."
    return TransientError("engine_killed", message, hint)


def relevant_lines(output: str) -> str:
    """The last lines, after the first error if that has scrolled away: vLLM ends with a traceback about another."""
    plain = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", output)
    lines = [line.rstrip()[:240] for line in plain.splitlines() if line.strip()]
    earlier = [line for line in lines[:-_LINES] if _ERROR.search(line) and not _REMARK.search(line)]
    return "\n".join([*([earlier[0], "..."] if earlier else []), *lines[-_LINES:]])


def with_output(what_happened: str, output: str) -> str:
    return f"{what_happened}. Its last output:\n{output or '(none)'}"


def model_crash_error(message: str, *, out_of_memory: bool = False) -> ModelyardError:
    if OLD_DRIVER.search(message):
        return OperatorError("gpu_too_old", f"The NVIDIA driver is too old for the engine. {message}", UPGRADE_DRIVER)
    if _NO_GPU.search(message):
        return gpu_unavailable(message)
    if out_of_memory or _OUT_OF_MEMORY.search(message):
        hint = "Resubmit with a smaller quantization_mode, a lower max_input_tokens or larger hardware."
        return SubmissionError("out_of_memory", message, hint)
    if _MEMORY_TAKEN.search(message):
        return engine_killed(message)
    hint = "If the engine's output reports a problem with the weights, resubmit with another quantization_mode."
    if _BAD_FLAG.search(message):
        hint = f"Check engine_args and MODELYARD_VLLM_COMMAND. Modelyard's flags are for vLLM {vllm_release.VERSION}."
    return SubmissionError("engine_crashed", message, hint)
