"""The command that starts one replica of an engine. docs/explanation/engines.md explains each derived flag."""

import json
import shlex
import sys
from typing import NamedTuple

from modelyard.domain.engines.sizing import ADAPTER_SLOTS, GIB, GPU_SHARE, Device
from modelyard.domain.submissions.engine_args import flag_name
from modelyard.runtimes.batch import Batch, shared_batch, whole_gpu_batch
from modelyard.runtimes.spec import EngineSpec

# Its better-known name, `vllm.entrypoints.openai.api_server`, is deprecated and goes away in vLLM 0.37.
VLLM_MODULE = "vllm.entrypoints.launchers.api_server.entry"
SPARE_ARGUMENTS = "arguments.json"
_BUILTIN_MODULE = "modelyard_engine"
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    # Or `python -m` would import from the working directory, which may hold a repo's files.
    "PYTHONSAFEPATH": "1",
    "PYTHONUNBUFFERED": "1",
}
_Flags = dict[str, list[str]]


class Command(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]
    """Variables to add to the environment that the engine inherits."""


def engine_command(
    spec: EngineSpec, replica: int, model: str, host: str, port: int, vllm_command: str | None
) -> Command:
    """For a process on this machine. `model` is the artifact's folder."""
    devices = spec.replicas[replica]
    vllm = shlex.split(vllm_command or "") or [sys.executable, "-m", VLLM_MODULE]
    arguments, environment = _command(spec, devices, _flags(spec, devices, model, host, port), sys.executable, vllm)
    return Command(arguments, environment | _local_environment(devices))


def spare_command() -> Command:
    """A built-in engine without a GPU, which waits for a file of its flags to appear in its working directory."""
    arguments = [sys.executable, "-m", _BUILTIN_MODULE, "--arguments-from", SPARE_ARGUMENTS]
    return Command(arguments, _ENVIRONMENT | _local_environment([]))


def _local_environment(devices: list[Device]) -> dict[str, str]:
    loopback = {"GLOO_SOCKET_IFNAME": "lo0"} if sys.platform == "darwin" else {}
    return loopback | {"CUDA_VISIBLE_DEVICES": ",".join(device.id for device in devices if device.is_gpu)}


def pod_command(spec: EngineSpec, model: str, port: int, vllm_command: str | None) -> Command:
    """`model` is a folder in the pod, or the artifact's URI."""
    devices = spec.replicas[0]
    flags = _flags(spec, devices, model, "0.0.0.0", port)
    if spec.engine == "vllm" and devices[0].is_gpu:
        # A pod has its GPUs to itself, so vLLM may fill them.
        flags["--gpu-memory-utilization"] = [str(GPU_SHARE)]
        del flags["--kv-cache-memory-bytes"]
        flags |= _batch_flags(whole_gpu_batch(spec, devices[0]))
    if model.startswith("s3://"):
        flags |= _streamer_flags(spec.weight_bytes, devices)
    return _command(spec, devices, flags, "python", shlex.split(vllm_command or "vllm serve"))


def _command(spec: EngineSpec, devices: list[Device], flags: _Flags, python: str, vllm: list[str]) -> Command:
    environment = dict(_ENVIRONMENT)
    if spec.engine == "builtin":
        return Command(_with_flags([python, "-m", _BUILTIN_MODULE, *spec.arguments], flags), environment)
    if spec.adapter_rank:
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "True"
    if "serve" in vllm:
        # `vllm serve` wants the model as its first argument.
        vllm.insert(vllm.index("serve") + 1, flags.pop("--model")[0])
    return Command(_with_flags([*vllm, *spec.arguments], flags), environment | _vllm_environment(devices))


def _flags(spec: EngineSpec, devices: list[Device], model: str, host: str, port: int) -> _Flags:
    flags = {
        "--model": [model],
        "--served-model-name": [spec.engine_id],
        "--host": [host],
        "--port": [str(port)],
        "--max-model-len": [str(spec.context_length)],
        "--kv-cache-memory-bytes": [str(spec.kv_cache)],
        "--runner": ["pooling" if spec.kind == "scorer" else "generate"],
    }
    if spec.adapter_rank:
        flags |= {"--enable-lora": [], "--max-loras": [str(ADAPTER_SLOTS)], "--max-lora-rank": [str(spec.adapter_rank)]}
    return flags | _vllm_flags(spec, devices) if spec.engine == "vllm" else flags


def _vllm_flags(spec: EngineSpec, devices: list[Device]) -> _Flags:
    # With the KV cache given in bytes, vLLM only checks that this share is free; it does not size anything by what
    # is free, which changes while a neighbour starts.
    share = min(spec.memory / min(device.total_memory for device in devices), 1)
    return {
        "--tensor-parallel-size": [str(len(devices))],
        "--gpu-memory-utilization": [f"{share:.4g}"],
        **_batch_flags(shared_batch(spec)),
        # This drops the repo's sampling defaults and keeps its end tokens.
        "--generation-config": ["vllm"],
        "--language-model-only": [],
    }


def _streamer_flags(weight_bytes: int, devices: list[Device]) -> _Flags:
    # With `distributed`, each GPU's worker reads its share and passes it on. Otherwise each reads all the weights.
    distributed = len(devices) > 1 and devices[0].is_gpu
    # The streamer's default is 8 readers. Each takes time to set up, which a small model does not win back.
    concurrency = min(max(2 * weight_bytes // len(devices) // GIB, 8), 32)
    options = json.dumps({"concurrency": concurrency, "distributed": distributed})
    return {"--load-format": ["runai_streamer"], "--model-loader-extra-config": [options]}


def _batch_flags(batch: Batch) -> _Flags:
    return {"--max-num-seqs": [str(batch.sequences)], "--max-num-batched-tokens": [str(batch.tokens)]}


def _vllm_environment(devices: list[Device]) -> dict[str, str]:
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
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


def _with_flags(start: list[str], flags: _Flags) -> list[str]:
    given = {flag_name(word) for word in start if word.startswith("-")}
    words = list(start)
    for flag, values in flags.items():
        if flag_name(flag) not in given:
            # An id may start with a dash, and would then pass for a flag.
            words += [f"{flag}={values[0]}"] if values and values[0].startswith("-") else [flag, *values]
    return words
