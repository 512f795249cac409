import pytest

from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.differences import among_few, among_rows, between, changes_in, recipe_of
from modelyard.domain.submissions.names import folder_name, repo_key
from modelyard.domain.submissions.submission import GenerationParams
from modelyard_gateway.records.build_record import record_of
from tests.support import samples

OTHER = ev.ArtifactRef(address="ef" * 16, generation=1)
FOLDER = {"model_repo": "/runs/support/checkpoint-500"}


def record(name="a", asked=None, *, prepared=True, params=None, **found):
    asked = samples.submitted(**asked or {})
    found = {"generation_params": GenerationParams(**dict(asked.generation_params) | (params or {}))} | found
    events = [asked, *[samples.uploaded(**found)] * prepared]
    return record_of(samples.state_of(*events, submission_id=name), None).model_dump(mode="json")


def own_template(source):
    return {"prompt_format": "chat_template", "chat_template": ChatTemplate(source=source)}


def differences(left, right):
    return {one.field: (one.left, one.right) for one in between(recipe_of(left), recipe_of(right))}


def test_the_same_request_differs_where_it_was_resolved_differently():
    assert differences(record(), record(params={"stopping_words": []})) == {"stopping_words": (["\n"], [])}
    assert differences(record(), record(quantization="none")) == {"quantization": ("fp8", "none")}
    assert differences(record(), record(commit="d" * 40, source="1")) == {"commit": ("c" * 10, "d" * 10)}
    assert list(differences(record(**own_template("a")), record(**own_template("b")))) == ["chat_template"]


def test_different_requests_that_were_resolved_alike_do_not_differ():
    spelled_out = {"model_repo": "Owner/Model", "formatter": "plain", "quantization_mode": "fp8", "tags": {"a": "1"}}
    assert differences(record(), record(asked=spelled_out, params={"overflow": "truncate"})) == {}


def test_an_overwritten_folder_differs_even_if_its_files_were_not_hashed():
    first = record(asked=FOLDER, commit=None, source="1")
    moved = {"asked": FOLDER, "commit": None, "artifact_uri": f"s3://modelyard/installation/{OTHER}/"}
    assert list(differences(first, record(**moved, source="2"))) == ["files"]
    assert list(differences(first, record(**moved, source="2", quantization="none"))) == [
        "files",
        "quantization",
    ]
    assert list(differences(first, record(**moved, source="1", quantization="none"))) == ["quantization"]
    assert list(differences(first, record(**moved))) == ["stored_weights"]
    rebuilt = f"s3://modelyard/installation/{samples.REF.address}/2/"
    assert differences(first, record(asked=FOLDER, commit=None, artifact_uri=rebuilt)) == {}


def test_formatters_go_by_their_names_and_otherwise_by_the_templates_that_differ():
    chatml = record(formatter=PRESETS["chatml"])
    edited = record(formatter=PRESETS["chatml"].model_copy(update={"response_template": "A:"}))
    assert differences(record(), chatml) == {"formatter": ("plain", "chatml")}
    assert differences(chatml, edited) == {"response_template": ("<|im_start|>assistant\n", "A:")}
    assert differences(record(**own_template("a")), chatml) == {"formatter": ("chat_template", "chatml")}
    assert differences(record(**own_template("a")), edited)["formatter"][1].startswith("custom-")


def test_what_an_unprepared_version_left_open_is_taken_from_the_one_before():
    versions = [
        record("v3", params={"stopping_words": ["</s>"]}),
        record("v2", {"revision": "typo"}, prepared=False),
        record("v1", params={"stopping_words": []}),
    ]
    assert changes_in(versions) == {
        "v2": [("revision", "main", "typo")],
        "v3": [("revision", "typo", "main"), ("stopping_words", [], ["</s>"])],
    }


def test_rows_show_only_the_fields_that_tell_them_apart():
    rows = [
        record("cold", {"generation_params": {"temperature": 0.5}}, params={"stopping_words": []}),
        record("warm", params={"stopping_words": []}),
        record("other", {"model_repo": "a/b"}, params={"stopping_words": []}, commit="d" * 40),
        record("pending", {"generation_params": {"temperature": 2}}, prepared=False),
        record("scorer", {"model_repo": "a/c"}, kind="scorer"),
        record("hidden") | {"model_repo": None},
    ]
    temperatures = {"cold": "0.5", "warm": "1.0", "other": "1.0", "pending": "2.0"}
    expected = {name: {"temperature": text} for name, text in temperatures.items()}
    assert among_rows(rows).own == expected | {"scorer": {}, "hidden": {}}
    assert among_few(rows[1:3])["other"] == {"model_repo": "a/b", "commit": "d" * 10}
    assert among_rows([rows[1], record("moved", params={"stopping_words": []}, commit="d" * 40)]).own["moved"] == {
        "commit": "d" * 10
    }


def test_a_value_that_most_rows_share_is_given_once_and_a_row_without_it_says_so():
    rows = [record(name, {"reward_repo": "a/judge"}) for name in "abc"]
    rows += [record("odd", {"generation_params": {"top_k": 7}, "chat_template_kwargs": {"think": False}})]
    odd = {"top_k": "7", "chat_template_kwargs": '{"think": false}', "reward_repo": "null"}
    assert among_rows(rows) == ({"top_k": "40", "reward_repo": "a/judge"}, {"a": {}, "b": {}, "c": {}, "odd": odd})


def test_rows_of_one_name_show_their_folders():
    rows = [record(run, {"model_repo": f"/{run}/out/checkpoint-500"}) for run in "ab"]
    assert among_rows(rows).own == {run: {"model_repo": f"/{run}/out/checkpoint-500"} for run in "ab"}
    assert among_rows(rows, without=["model_repo"]).own == {"a": {}, "b": {}}


@pytest.mark.parametrize(
    ("repo", "name"),
    [
        ("/runs/support/checkpoint-500", "support/checkpoint-500"),
        ("//runs/support/./checkpoint-500/", "support/checkpoint-500"),
        ("/model", "model"),
        ("/" + "x" * 200 + "/end", "x" * 124 + "/end"),
        ("/", None),
        ("owner/name", None),
    ],
)
def test_a_folder_is_named_by_its_last_two_parts(repo, name):
    assert folder_name(repo) == name


def test_the_hub_ignores_case_and_a_path_does_not():
    assert {repo_key(one) for one in ("Acme/Tiny/", "hf.co/acme/tiny/tree/v2", "hf.co/acme/tiny/discussions/3")} == {
        "acme/tiny"
    }
    assert repo_key("/runs/A/") == repo_key("/runs//A") != repo_key("/runs/a")
