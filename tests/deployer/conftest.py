import os

import pytest


@pytest.fixture
def two_gpus(installation, tmp_path, monkeypatch):
    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    program.write_text(
        "#!/bin/sh\necho '0, GPU-aaa, NVIDIA L4, 24576, 8.9'\necho '1, GPU-bbb, NVIDIA L4, 24576, 8.9'\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    installation.settings.engine_memory = None
    return program
