"""The tutorial's commands work, and print what its page shows."""

import re
import sys
from pathlib import Path

import pytest

from modelyard.settings import Settings
from tests.support.stack import REPOSITORY, Shell
from tests.support.waiting import wait_for

PAGE = REPOSITORY / "docs" / "tutorial" / "first-model.md"
# A block of commands, and the output under it. Output that a model has a part in is marked as varying.
STEP = re.compile(r"^```sh\n(.*?)^```\n(?:\n(<!-- varies -->\n)?```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
WINNER, BASELINE = "huggingfacetb-smollm2-1_47351_v1", "distilbert-distilgpt2_v1"


def lines_of(output):
    """Without what changes from run to run: numbers that stand alone, and the spaces that align them."""
    return [" ".join(re.sub(r"(?<![\w-])\d[\d.,]*", "N", line).split()) for line in output.splitlines()]


def assert_shows(printed, shown):
    assert [line for line in lines_of(shown) if line not in ("...", *lines_of(printed))] == [], printed


@pytest.mark.slow
def test_the_tutorial_runs_as_it_is_written(tmp_path):
    (install, _, _), (up, _, up_shows), (second_terminal, _, _), *steps = STEP.findall(PAGE.read_text())
    # The environment that runs this test stands in for the one that the first step makes.
    (tmp_path / ".venv").symlink_to(Path(sys.prefix))
    variables = {
        "HOME": str(tmp_path),
        "MODELYARD_TOOLS_DIR": str(Settings().tools_dir),
        "CUDA_VISIBLE_DEVICES": "",
        "MODELYARD_STRESS_REQUESTS": "1",
    }
    said = {}
    with Shell(tmp_path / "modelyard-tutorial", **variables) as shell:
        shell.run("bash", "-ec", install.replace("make", "make --dry-run"), cwd=REPOSITORY)
        stack = shell.start("bash", "-ec", f"cd ~\n{up}")
        wait_for(lambda: shell.files.stack_url() or stack.poll() is not None, what="the stack")
        assert stack.poll() is None, stack.stdout.read()

        for commands, varies, shown in steps:
            status = 1 if shown.startswith("Error") else 0
            done = shell.run("bash", "-ec", f"exec 2>&1\n{second_terminal}{commands}", status=status, cwd=tmp_path)
            print(commands, done.stdout, sep="")
            if varies:
                said[commands.split()[1]] = done.stdout.splitlines(), shown.splitlines()
            else:
                assert_shows(done.stdout, shown)

        assert_shows(stack.communicate(timeout=60)[0], up_shows)
        assert (stack.returncode, shell.files.root.exists()) == (0, False)

    for chat in said.pop("chat"):
        assert chat[0] == "Scores by logprob:"
        assert [bool(re.match(r" +-?\d+\.\d+  ['\"]", line)) for line in chat[1:6]] == [True] * 4 + [False]
    for lines in said.pop("evaluate"):
        ranked = [line.split()[1] for line in lines if re.match(r"\d +\S+_v1 ", line)]
        assert ranked == [WINNER, BASELINE]
        assert f"Winner: {WINNER} (HuggingFaceTB/SmolLM2-135M-Instruct)" in lines
        assert lines[-1].startswith("The replies are at http://127.0.0.1:")
    assert said == {}
