"""A driver or a GPU that is too old for CUDA 13, as a stand-in for nvidia-smi reports it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from modelyard.errors import OperatorError
from modelyard.runtimes.crash_output import model_crash_error
from modelyard.runtimes.local import devices
from modelyard.runtimes.local.devices import local_hardware, torch_gpus
from modelyard.settings import Settings
from modelyard_cli import doctor
from modelyard_cli.stack.temporary_stack import temporary_stack

VLLM = f"{sys.executable} -m vllm"
L4, T4, V100 = "NVIDIA L4, 23034, 8.9", "Tesla T4, 15360, 7.5", "Tesla V100, 16384, 7.0"


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("MODELYARD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MODELYARD_VLLM_COMMAND", VLLM)
    for name in ("CUDA_VISIBLE_DEVICES", "VLLM_ENABLE_CUDA_COMPATIBILITY", "MAKEFLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(devices, "_cuda_of_torch", lambda: 13)

    def plug_in(driver, *cards, first=""):
        rows = "".join(f"echo '{index}, GPU-{index}, {card}, {driver}'\n" for index, card in enumerate(cards))
        program.write_text(f"#!/bin/sh\n{first}\n[ \"$1\" = -L ] && echo 'GPU 0: a card' && exit\n{rows}")
        program.chmod(0o755)

    return plug_in


@pytest.mark.parametrize("engine", ["vllm", "builtin"])
@pytest.mark.parametrize(
    ("driver", "card", "cause", "fix"),
    [
        ("575.57.08", L4, "driver is version 575.57.08, and CUDA 13 needs 580", "Upgrade the driver"),
        ("580.65.06", V100, "V100 has compute capability 7.0, and CUDA 13 needs 7.5", "Use a newer GPU"),
        ("535.104.05", V100, "V100 has compute capability 7.0", "Use a newer GPU"),
    ],
)
def test_it_is_the_operators_fault_and_the_hint_names_the_way_out(plug_in, engine, driver, card, cause, fix):
    plug_in(driver, card)
    with pytest.raises(OperatorError, match=cause) as fault:
        local_hardware(Settings(engine=engine, vllm_command=VLLM))
    assert fault.value.code == "gpu_too_old"
    assert fault.value.hint.startswith(fix)
    assert torch_gpus() == []


def test_a_driver_too_old_to_report_compute_capability_is_not_taken_for_no_gpu(plug_in):
    plug_in("470.256.02", "Tesla T4, 15109, P8", first='case "$1" in *compute_cap*) exit 2 ;; esac')
    with pytest.raises(OperatorError, match=r"version 470\.256\.02"):
        local_hardware(Settings(vllm_command=VLLM))


def test_an_old_card_beside_a_new_one_is_left_out_and_doctor_says_so(plug_in):
    plug_in("580.65.06", V100, T4)
    assert [gpu.id for gpu in torch_gpus()] == ["GPU-1"]
    assert doctor._engine(Settings(vllm_command=VLLM)) == (
        "vllm on Tesla T4 (13.8 GiB), with driver 580.65.06; "
        "not used: Tesla V100 has compute capability 7.0, and CUDA 13 needs 7.5 or higher"
    )


def test_each_way_out_works(plug_in, monkeypatch):
    plug_in("550.54.15", L4)
    assert local_hardware(Settings(vllm_command="/bin/sh vllm")).has_gpus
    with monkeypatch.context() as patch:
        patch.setattr(devices, "_cuda_of_torch", lambda: 12)
        assert local_hardware(Settings(vllm_command=VLLM)).has_gpus
    monkeypatch.setenv("VLLM_ENABLE_CUDA_COMPATIBILITY", "1")
    assert local_hardware(Settings(vllm_command=VLLM)).has_gpus
    assert torch_gpus() == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not local_hardware(Settings(engine="builtin")).has_gpus


def test_a_command_that_would_deploy_stops_before_it_starts_a_stack(plug_in, tmp_path):
    plug_in("550.54.15", L4)
    with pytest.raises(OperatorError, match="needs 580"), temporary_stack():
        pass
    assert not (tmp_path / "home").exists()


def test_an_engine_that_finds_the_driver_too_old_is_not_held_against_the_model():
    error = model_crash_error("RuntimeError: The NVIDIA driver on your system is too old (found version 12040).")
    assert (type(error), error.code) == (OperatorError, "gpu_too_old")


def test_make_stops_before_it_installs_and_takes_the_cpu_when_told_to(plug_in, tmp_path):
    python = tmp_path / "venv" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\n[ "$2" = pip ] && exec echo "pip $*"\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)

    def make(**variables):
        command = ["make", "-C", Path(__file__).parents[2], f"VENV={tmp_path / 'venv'}", "install"]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)

    plug_in("550.54.15", L4)
    stopped = make()
    assert stopped.returncode
    assert "CUDA 13 needs 580 or later.\nUpgrade the driver" in stopped.stderr
    assert "pip" not in stopped.stdout.split()
    assert "--editable .[local]" in make(CUDA_VISIBLE_DEVICES="").stdout
    plug_in("580.65.06", L4)
    assert "--editable .[gpu]" in make().stdout
