"""Real vLLM on a CPU, from the environment that infra/install-test-vllm.sh makes."""

import os
import shlex
from pathlib import Path

import pytest

from modelyard.runtimes.commands import VLLM_MODULE


def vllm_command() -> str:
    """The value for MODELYARD_VLLM_COMMAND. Skips the test where there is no such environment."""
    named = os.environ.get("MODELYARD_TEST_VLLM")
    if not named:
        pytest.skip("MODELYARD_TEST_VLLM does not name a python with vLLM; infra/install-test-vllm.sh makes one")
    # Not resolved: an environment's python is a link to one that has no vLLM.
    python = Path(named).absolute()
    assert python.exists(), f"MODELYARD_TEST_VLLM names {python}, which does not exist"
    # No compiling and no worker process, for a quick start; float32, to compare with transformers closely.
    flags = ["--enforce-eager", "--distributed-executor-backend", "uni", "--dtype", "float32"]
    # Unlike 0.35, this release adapts the head too, and then dies if `prompt_logprobs` shares a step with a request.
    layers = ["--lora-target-modules", "qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
    return shlex.join(["env", "TORCHDYNAMO_DISABLE=1", str(python), "-m", VLLM_MODULE, *layers, *flags])
