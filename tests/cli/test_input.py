"""What the command does before it needs a stack."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

from modelyard.errors import OperatorError, SubmissionError
from modelyard.settings import Settings
from modelyard_cli.grid import grid_from
from modelyard_cli.main import app
from modelyard_cli.output import plain
from modelyard_cli.sources import changes_from, submission_from
from modelyard_cli.stack import programs
from tests.support.ports import held_port
from tests.support.stack import Shell


def test_flags_go_on_top_of_a_file_whose_folder_is_relative_to_it(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "s.yaml").write_text("model_repo: ./checkpoint\nformatter: chatml\ngeneration_params: {top_k: 3}\n")
    sets = ["best_of=2", r"stopping_words=['\n', 'You:']", r"formatter.bot_template={bot_name}: {message}\n"]
    fields = submission_from(str(tmp_path / "s.yaml"), changes_from(sets, revision="007", model_name=None))
    assert (fields["model_repo"], fields["revision"]) == (str(tmp_path / "checkpoint"), "007")
    assert fields["generation_params"] == {"top_k": 3, "best_of": 2, "stopping_words": ["\n", "You:"]}
    assert fields["formatter"]["bot_template"] == "{bot_name}: {message}\n"
    assert fields["formatter"]["response_template"] == "<|im_start|>assistant\n"


def test_a_templates_variables_have_types_on_the_command_line():
    sets = [f"chat_template_kwargs.{one}" for one in ("think=false", "budget=5", "name='5'", "my_template=true")]
    fields = submission_from("a/b", changes_from(sets, preset="api"))
    expected = {"think": False, "budget": 5, "name": "5", "my_template": True}
    assert fields == {"model_repo": "a/b", "preset": "api", "chat_template_kwargs": expected}
    assert list(grid_from(["chat_template_kwargs.think=true,false"], {}).values()) == [[True, False]]


def test_a_base_in_a_relative_folder_is_resolved_wherever_it_is_named(tmp_path, monkeypatch):
    (tmp_path / "base").mkdir()
    (tmp_path / "s.yaml").write_text("model_repo: a/b\nbase_repo: base\n")
    from_file = submission_from(str(tmp_path / "s.yaml"), {})
    monkeypatch.chdir(tmp_path)
    for fields in (from_file, changes_from(["base_repo=./base"]), changes_from([], base_repo="base")):
        assert fields["base_repo"] == str(tmp_path / "base")


@pytest.mark.parametrize(
    ("source", "sets", "named"),
    [
        ("missing.yaml", [], "no file missing.yaml"),
        ("./missing", [], "no folder ./missing"),
        ("a/b", ["best_of"], "has no value"),
        ("a/b", ["bestof=2"], "generation_params.best_of"),
        ("a/b", ["stopping_words=[oops"], "value of stopping_words"),
    ],
)
def test_a_mistake_is_named(source, sets, named):
    with pytest.raises(SubmissionError, match=named):
        submission_from(source, changes_from(sets))


def test_a_bad_submission_starts_no_stack(tmp_path):
    said = Shell(tmp_path / "home")("run", "a/b", "--quantization", "fp9", status=1).stderr
    assert "the nearest valid choice is 'fp8'" in said
    assert not (tmp_path / "home").exists()


def test_text_cannot_drive_the_terminal():
    assert plain("a\x1b[2J\r\x9b\n\té") == "a\\x1b[2J\\x0d\\x9b\n\té"


def test_light_commands_import_nothing_heavy():
    script = "import sys, modelyard_cli.main, modelyard.settings.home; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "boto3", "nats", "faststream", "fastapi", "aiohttp"} & set(loaded)


@pytest.mark.parametrize(("platform", "advice"), [("darwin", "brew install nats-server"), ("linux", "apt-get install")])
def test_a_server_that_cannot_be_had_is_named_with_how_to_install_it(tmp_path, monkeypatch, platform, advice):
    def unavailable(*_):
        raise LookupError("not offered")

    monkeypatch.setattr(programs.shutil, "which", lambda *_, **__: None)
    monkeypatch.setattr(programs, "_from_conda_forge", unavailable)
    settings = Settings(tools_dir=tmp_path, nats_server=None)
    monkeypatch.setattr(programs.sys, "platform", platform)
    with pytest.raises(OperatorError, match="conda-forge: not offered") as caught:
        programs.obtain(programs.NATS, settings)
    assert advice in caught.value.hint


def test_the_doctor_names_the_fix_for_each_fault(tmp_path):
    nowhere = f"127.0.0.1:{held_port()}"
    shell = Shell(
        tmp_path,
        MODELYARD_NATS_URL=f"nats://user:secret@{nowhere}",
        MODELYARD_MINIO=str(tmp_path / "absent"),
        MODELYARD_VLLM_COMMAND="no-such-vllm serve",
        HF_ENDPOINT=f"http://{nowhere}",
    )
    findings = shell.json("doctor", status=1)
    faults = {finding["check"]: finding["fix"] for finding in findings if not finding["ok"]}
    assert list(faults) == ["NATS", "S3", "engine", "Hub"]
    assert all(faults.values())
    assert "secret" not in str(findings)


def test_a_service_that_waits_for_nats_says_so_and_still_stops(tmp_path):
    with Shell(tmp_path, MODELYARD_NATS_URL=f"nats://127.0.0.1:{held_port()}") as shell:
        service = shell.start(shell.program, "serve", "checker")
        assert "NATS is not answering" in service.stdout.readline()
        service.terminate()
        assert service.wait(30) == 0


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("submit a/b --until serving --no-wait", "--no-wait"),
        ("resubmit a_v1 --until serving --no-wait", "--no-wait"),
        ("submit a/b --until measured", "serving"),
        ("wait a_v1 --timeout soon", "duration"),
        ("sweep a/b --grid top_k=1,2", "--grid"),
        ("cleanup a/b", "--grid"),
    ],
)
def test_wrong_usage_is_explained(arguments, said):
    result = CliRunner().invoke(app, arguments.split())
    assert (result.exit_code, said in result.output) == (2, True), result.output
