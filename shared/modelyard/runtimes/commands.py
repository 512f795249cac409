"""The command that starts one replica of an engine. docs/engines.md explains each derived flag."""

import shlex
import sys
from typing import NamedTuple

from modelyard.domain.sizing import Device
from modelyard.runtimes.spec import EngineSpec

# Its better-known name, `vllm.entrypoints.openai.api_server`, is deprecated and goes away in vLLM 0.37.
VLLM_MODULE = "vllm.entrypoints.launchers.api_server.entry"
_ALIASES = {"-tp": "--tensor-parallel-size", "--device-memory-utilization": "--gpu-memory-utilization"}
# Tokens in one step. vLLM's default grows with the GPU, and its activations would outgrow a small share.
_STEP_TOKENS = 2048


class Command(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]
    """To be laid over the environment that the engine inherits."""


def engine_command(
    spec: EngineSpec, replica: int, model: str, host: str, port: int, vllm_command: str | None
) -> Command:
    """`model` is the artifact's folder."""
    devices = spec.replicas[replica]
    flags = {
        "--model": [model],
        "--served-model-name": [spec.submission_id],
        "--host": [host],
        "--port": [str(port)],
        "--max-model-len": [str(spec.context_length)],
        "--kv-cache-memory-bytes": [str(spec.kv_cache)],
        "--runner": ["pooling" if spec.kind == "scorer" else "generate"],
    }
    environment = {
        "CUDA_VISIBLE_DEVICES": ",".join(device.id for device in devices if device.is_gpu),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
        # Or `python -m` would import from the working directory, which may hold a repo's files.
        "PYTHONSAFEPATH": "1",
        "PYTHONUNBUFFERED": "1",
    }
    if spec.engine == "builtin":
        return Command(_with_flags([sys.executable, "-m", "modelyard_engine"], flags), environment)
    start = shlex.split(vllm_command or "") or [sys.executable, "-m", VLLM_MODULE]
    if "serve" in start:
        # `vllm serve` wants the model as its first argument.
        start.insert(start.index("serve") + 1, flags.pop("--model")[0])
    return Command(_with_flags(start, flags | _vllm_flags(spec, devices)), environment | _vllm_environment(devices))


def _vllm_flags(spec: EngineSpec, devices: list[Device]) -> dict[str, list[str]]:
    # With the KV cache given in bytes, vLLM only checks that this share is free; it does not size anything by what
    # is free, which changes while a neighbour starts.
    share = min(spec.memory / min(device.total_memory for device in devices), 1)
    # An encoder cannot take its input in parts.
    step = max(_STEP_TOKENS, spec.context_length) if spec.kind == "scorer" else _STEP_TOKENS
    return {
        "--tensor-parallel-size": [str(len(devices))],
        "--gpu-memory-utilization": [f"{share:.4g}"],
        "--max-num-seqs": [str(min(max(16 * spec.best_of, 32), 256))],
        "--max-num-batched-tokens": [str(step)],
        # This drops the repo's sampling defaults and keeps its end tokens.
        "--generation-config": ["vllm"],
        "--language-model-only": [],
    }


def _vllm_environment(devices: list[Device]) -> dict[str, str]:
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # As many stopping words as a submission may have; vLLM's own limit is 4.
        "VLLM_MAX_STOP_STRINGS": "32",
    }
    if not any(device.is_gpu for device in devices):
        # Every engine would pin its threads to the same cores, and a forked worker can hang in OpenMP.
        environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        # Or a CPU build starts a worker process even when it is told not to.
        environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return environment


def _with_flags(start: list[str], flags: dict[str, list[str]]) -> list[str]:
    given = {_flag_name(word) for word in start if word.startswith("-")}
    return start + [word for flag, values in flags.items() if flag not in given for word in (flag, *values)]


def _flag_name(word: str) -> str:
    """vLLM also takes `--flag=value`, `--a_flag` and `--no-flag`."""
    name = word.partition("=")[0].replace("_", "-").replace("--no-", "--", 1)
    return _ALIASES.get(name, name)
