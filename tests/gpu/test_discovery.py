"""What the deployer reads from nvidia-smi is what CUDA finds in the process that it starts."""

import json
import os
import subprocess
import sys

import pytest

from modelyard.runtimes.commands import engine_command
from modelyard.runtimes.local.devices import local_hardware
from modelyard.settings import Settings
from modelyard.system.nvidia import visible_gpus
from tests.engine.running import engine_spec

ASK_CUDA = """
import json, torch
cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
print(json.dumps([[f"GPU-{one.uuid}", one.name, float(f"{one.major}.{one.minor}"), one.total_memory] for one in cards]))
"""


def test_an_engine_sees_exactly_the_gpu_that_was_reserved(device):
    environment = engine_command(engine_spec(replicas=[[device]]), 0, "/model", "127.0.0.1", 1, None).environment
    seen = json.loads(subprocess.check_output([sys.executable, "-c", ASK_CUDA], env=os.environ | environment))
    # CUDA does not count the memory that the driver keeps for itself.
    described = [device.id, device.name, device.compute_capability, pytest.approx(device.total_memory, rel=0.07)]
    assert seen == ([described] if device.is_gpu else [])
    assert all(device.memory < total for *_, total in seen)


def test_a_gpu_is_chosen_by_its_index_or_its_uuid_and_has_its_drivers_version(device, monkeypatch):
    if not device.is_gpu:
        pytest.skip("Main memory has no index")
    [index] = [gpu.number for gpu in visible_gpus() if gpu.uuid == device.id]
    for name in (index, device.id, device.id[:12]):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", name)
        assert local_hardware(Settings(engine="builtin")).devices == [device]
    assert device.driver in subprocess.check_output(["nvidia-smi"], text=True)
