"""Installing as a user does, into a new environment outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.models import tiny_llama
from tests.support.stack import REPOSITORY, Shell

pytestmark = [pytest.mark.slow, pytest.mark.alone, pytest.mark.timeout(1200)]


@pytest.fixture
def environment(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    yield tmp_path / "venv" / "bin"
    shutil.rmtree(tmp_path / "venv")


def install(environment, requirement):
    pip = [sys.executable, "-m", "pip", "--python", environment / "python", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--constraint", REPOSITORY / "constraints.txt", requirement], check=True)


def test_the_wheel_names_its_missing_extra_and_with_it_runs_the_demo(environment, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, REPOSITORY], check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    install(environment, wheel)
    with Shell(tmp_path / "home", environment) as shell:
        for command in (["run", "owner/model"], ["up"], ["doctor"]):
            done = shell(*command, status=1, cwd=tmp_path)
            assert "modelyard[local]" in done.stdout + done.stderr
        assert "modelyard[reaper]" in shell("serve", "reaper", status=1, cwd=tmp_path).stderr

        install(environment, f"{wheel}[local]")
        result = shell.json("run", "HuggingFaceTB/SmolLM2-135M-Instruct", "--set", "temperature=0", cwd=tmp_path)
    assert "Paris" in result["reply"]["model_output"]
    assert [result["record"][field] for field in ("status", "quantization", "model_size")] == [
        "torndown",
        "fp8",
        "135M",
    ]


def test_an_install_from_git_runs(environment, tmp_path):
    if not (REPOSITORY / ".git").exists():
        pytest.skip("this is not a git checkout")
    # The wheel's test shows that the dependencies install. Borrowing them here saves unpacking torch a second time.
    [packages] = environment.parent.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install(environment, f"modelyard[local] @ git+{REPOSITORY.as_uri()}")
    assert (packages / "modelyard_cli").is_dir()
    with Shell(tmp_path / "home", environment) as shell:
        record = shell.json("run", tiny_llama(tmp_path / "model"), "--set", "best_of=2", cwd=tmp_path)["record"]
    assert (record["status"], record["stress"]["failures"]) == ("torndown", 0)
