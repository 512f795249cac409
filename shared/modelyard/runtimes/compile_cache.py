"""What lets one engine reuse what vLLM compiled for another. docs/explanation/cold-starts.md has the reasons."""

import re
import shlex
from pathlib import Path

from modelyard.domain.engines.sizing import MIB
from modelyard.runtimes.spec import EngineSpec


def model_folder(spec: EngineSpec) -> str:
    """The name under which an engine sees its artifact. The model's path is part of vLLM's cache key.

    Fine-tunes of one base get one name. The size keeps apart checkpoints that have one config but other tensors.
    """
    return f"model-{spec.weight_bytes // MIB}"


def takes_relative_path(vllm_command: str | None) -> bool:
    """Any other program may be a wrapper that starts vLLM in another directory, or in a container."""
    words = [word for word in shlex.split(vllm_command or "vllm") if word != "env" and "=" not in word]
    return bool(words and re.fullmatch(r"vllm|python[\d.]*", Path(words[0]).name))


def cache_variables(folder: str) -> dict[str, str]:
    return {
        "VLLM_CACHE_ROOT": folder,
        # These two find a kernel by its source, so it serves models whose keys differ.
        "TRITON_CACHE_DIR": f"{folder}/triton",
        "FLASHINFER_WORKSPACE_BASE": f"{folder}/flashinfer",
    }
