import os

import pytest


@pytest.fixture
def two_gpus(installation, tmp_path, monkeypatch):
    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    rows = (f"echo '{names}, NVIDIA L4, 24576, 8.9, 580.65.06'\n" for names in ("0, GPU-aaa", "1, GPU-bbb"))
    program.write_text("#!/bin/sh\n" + "".join(rows))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    installation.settings.engine_memory = None
    return program
