"""What `modelyard evaluate` makes of its words before it needs a stack."""

import pytest
from typer.testing import CliRunner

from modelyard.errors import SubmissionError
from modelyard_cli.evaluating.arguments import Model, candidates_from, dataset_file
from modelyard_cli.main import app
from modelyard_cli.stack import temporary_stack


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(temporary_stack, "temporary_stack", lambda: pytest.fail("It went on to the stack."))
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "chats").write_text("Hello\n")
    (tmp_path / "recipe.yaml").write_text("model_repo: a/b\n")


def test_only_a_file_that_is_no_submission_is_a_dataset():
    assert dataset_file("chats").contents == b"Hello\n"
    assert [dataset_file(word) for word in ("checkpoint", "recipe.yaml", "prod", "a/b")] == [None] * 4
    with pytest.raises(SubmissionError, match=r"Cannot read data/typo\.jsonl"):
        dataset_file("data/typo.jsonl")


def test_a_grid_multiplies_what_is_submitted_and_leaves_an_alias_alone(tmp_path):
    folder = {"model_repo": str(tmp_path / "checkpoint")}
    assert candidates_from(["prod", "checkpoint"], {}, ["top_k=1,2"]) == [
        Model("prod"),
        Model("checkpoint top_k=1", folder | {"generation_params": {"top_k": 1}}),
        Model("checkpoint top_k=2", folder | {"generation_params": {"top_k": 2}}),
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("chats", "at least one model"),
        ("checkpoint ./checkpoint/", "given twice"),
        ("checkpoint --dry-run", "needs --keep"),
        ("checkpoint --criteria Brief", "need --judge"),
        ("prod staging --set best_of=1", "apply to folders"),
        (" ".join(f"a/b{number}" for number in range(65)), "limit is 64"),
    ],
    ids=lambda text: text[:40],
)
def test_wrong_usage_is_named(words, cause):
    done = CliRunner().invoke(app, ["evaluate", *words.split()])
    assert (done.exit_code, cause in " ".join(done.stderr.replace("│", "").split())) == (2, True), done.stderr
