import pytest

from modelyard.domain.submissions.events import Submitted
from modelyard.domain.submissions.tags import read_tag_filter, read_tags, tag_texts
from modelyard.errors import SubmissionError
from modelyard.parsing.submissions import merged, read_fields, validate


@pytest.mark.parametrize(
    ("text", "tags"),
    [
        ("tags: {lr: 2e-3, seed: 007, packed: no}", {"lr": "2e-3", "seed": "007", "packed": "no"}),
        ("tags:\n  optim.lr: 1.0\n  best: ''\n  gone:", {"optim.lr": "1.0", "best": ""}),
        ('{"tags": {"lr": 0.002, "steps": 500, "packed": true}}', {"lr": "0.002", "steps": "500", "packed": "true"}),
    ],
)
def test_a_tag_stays_the_text_that_was_written(text, tags):
    assert validate(read_fields(text.encode()) | {"model_repo": "a/b"}).tags == tags


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        (["lr=1"], "tags should be a mapping"),
        ({"=cmd": "1"}, "tags has the key '=cmd'"),
        ({"k" * 65: "1"}, "up to 64 letters"),
        ({"lr": "x" * 257}, "257 characters for lr; the limit is 256"),
        ({"lr": "a\nb"}, "not one line"),
        ({"lr": [1]}, "neither text nor a number"),
        ({f"k{number}": "" for number in range(33)}, "33 keys; the limit is 32"),
    ],
)
def test_a_bad_tag_is_refused_with_its_cause(tags, cause):
    with pytest.raises(SubmissionError, match=cause):
        validate({"model_repo": "a/b", "tags": tags})


def test_tags_are_read_from_words_and_written_back():
    words = ["lr=2e-3", "best", "note=a=b, c"]
    assert read_tags(words) == {"lr": "2e-3", "best": "", "note": "a=b, c"}
    assert tag_texts(read_tags(words)) == words
    assert [read_tag_filter(text) for text in ("lr", "lr=", "lr = 1")] == [("lr", None), ("lr", ""), ("lr", "1")]
    with pytest.raises(ValueError, match="'lr' twice"):
        read_tags(["lr=1", "lr=2"])


def test_changes_add_replace_and_remove_single_tags():
    before = {"model_repo": "a/b", "tags": {"lr": "1", "seed": "1", "data": "x"}}
    changes = {"tags": {"lr": "2", "seed": None, "never": None, "new": "y"}}
    assert validate(merged(before, changes)).tags == {"lr": "2", "data": "x", "new": "y"}


def test_older_workers_leave_a_tagged_submission_alone():
    assert Submitted(model_repo="a/b", tags={"lr": "1"}).needed_version == 2
