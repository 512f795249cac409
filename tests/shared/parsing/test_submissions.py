import ast
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from modelyard.domain.submissions.record import Record
from modelyard.domain.submissions.submission import MAX_BYTES
from modelyard.errors import SubmissionError
from modelyard.parsing.submissions import merged, read_fields, validate

FIELDS = {
    "model_repo": "owner/model",
    "model_name": "café try",
    "formatter": {"bot_template": "{bot_name}'s: {message}\n", "truncate_by_message": True},
    "generation_params": {"temperature": 0.5, "stopping_words": ["\n", "no", "You:"]},
}
RECORD = f"""owner-model

submission_id: owner-model_v2
status: torndown
celo_rating: 9999.0
best_of: 3
latencies: [{{'batch_size': 1}}]
model_repo: owner/model
model_name: café try
formatter: {FIELDS["formatter"]!r}
generation_params: {FIELDS["generation_params"]!r}
timestamp: 2026-03-10T00:22:03+00:00"""
DOCUMENTS = {
    "record": RECORD,
    "json": json.dumps(FIELDS, indent=2, ensure_ascii=False),
    "json with tabs": json.dumps(FIELDS, indent="\t"),
    "python": repr(FIELDS),
    "yaml": yaml.safe_dump(FIELDS, allow_unicode=True),
    "yaml with a header": "# mine\n---\n" + yaml.safe_dump(FIELDS, default_flow_style=None),
}
SAVINGS = {
    "as it is": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "fenced": lambda text: f"```yaml\n{text}\n```\n".encode(),
    "indented": lambda text: ("\n\n" + "".join(f"  {line}  \n" for line in text.split("\n"))).encode(),
}


def read(data):
    data = data.encode() if isinstance(data, str) else data
    return validate(read_fields(data)).as_given()


def refusal(data):
    with pytest.raises(SubmissionError) as caught:
        read(data)
    return caught.value


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("document", DOCUMENTS)
def test_every_form_however_saved_is_the_same_submission(document, saving):
    assert read(SAVINGS[saving](DOCUMENTS[document])) == FIELDS


def test_stray_spaces_in_a_record_make_no_difference():
    lines = [" \t\u00a0"[n % 3] * (n % 4) + line.replace(": ", " :  ", 1) for n, line in enumerate(RECORD.split("\n"))]
    assert read("\n".join(lines)) == FIELDS


@pytest.mark.parametrize("space", ["\t", "\u00a0"])
def test_pasted_yaml_may_have_other_spaces_and_nulls(space):
    text = f"model_repo:{space}a/b\nmodel_name: 👩\u200d💻\u00a0x\ngeneration_params:\n{space}top_k: 3\n{space}top_p:\n"
    assert read(text) == {"model_repo": "a/b", "model_name": "👩\u200d💻\u00a0x", "generation_params": {"top_k": 3}}


def test_records_of_the_old_system(outside_data):
    files = sorted((outside_data / "records").glob("*.txt"))
    assert len(files) == 5
    for file in files:
        lines = dict(line.split(": ", 1) for line in file.read_text().splitlines() if ": " in line)
        expected = {key: lines[key] for key in ("model_repo", "model_name", "reward_model") if key in lines}
        expected |= {key: ast.literal_eval(lines[key]) for key in ("formatter", "generation_params") if key in lines}
        assert read(file.read_bytes()) == expected
        assert set(lines) <= set(Record.model_fields)


@pytest.mark.parametrize(
    ("typed", "repo", "revision"),
    [
        (" owner/model/ ", "owner/model", None),
        ("gpt2", "gpt2", None),
        ("https://huggingface.co/owner/model?library=vllm#top", "owner/model", None),
        ("hf.co/owner/model/", "owner/model", None),
        ("https://huggingface.co/owner/model/tree/v1.0", "owner/model", "v1.0"),
        ("https://huggingface.co/gpt2/tree/main", "gpt2", "main"),
        ("https://huggingface.co/owner/model/tree/refs%2Fpr%2F3", "owner/model", "refs/pr/3"),
        ("https://huggingface.co/owner/model/tree/refs/pr/3", "owner/model", "refs/pr/3"),
        ("https://huggingface.co/owner/model/blob/main/config.json", "owner/model", "main"),
    ],
)
def test_hub_urls(typed, repo, revision):
    fields = read(json.dumps({"model_repo": typed}))
    assert (fields["model_repo"], fields.get("revision")) == (repo, revision)


@pytest.mark.parametrize("block", ["", "generation_params:\n  top_k: 4\n"])
@pytest.mark.parametrize("revision", ["0123456", "1234567", "1e10", "1.10", "no", "2026-01-02"])
def test_a_revision_that_looks_like_something_else_stays_as_typed(revision, block):
    assert read(f"model_repo: a/b\nrevision: {revision}  # pinned\n{block}")["revision"] == revision


def test_a_python_list_inside_yaml_has_its_newline():
    text = "model_repo: a/b\ngeneration_params:\n  stopping_words: ['\\n', 'You:']\n"
    assert read(text)["generation_params"] == {"stopping_words": ["\n", "You:"]}


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("model_repo: a/b\nrevison: x", ["'revison'", "'revision'"]),
        ("model_repo: a/b\nbest_of: 2", ["'best_of'", "'generation_params.best_of'"]),
        ("model_repo: a/b\ngeneration_params: {temprature: 1}", ["'generation_params.temperature'"]),
        ("model_repo: a/b\ngeneration_params: {top_p: 1.5}", ["generation_params.top_p", "highest allowed is 1"]),
        ("model_repo: a/b\ngeneration_params: {best_of: 0}", ["best_of", "lowest allowed is 1"]),
        ("model_repo: a/b\ngeneration_params: {'top_k': True}", ["top_k should be a number"]),
        ("model_repo: a/b\ngeneration_params: {temperature: nan}", ["temperature is 'nan'"]),
        ("model_repo: a/b\nquantization_mode: FP-8", ["quantization_mode", "nearest valid choice is 'fp8'"]),
        ("model_repo: a/b\nformatter: chatlm", ["formatter is 'chatlm'", "choice is 'chatml'"]),
        ("model_repo: a/b\nformatter: {'bot_template': '{message.__class__}'}", ["bot_template", "__class__"]),
        ("model_repo: a/b\nformatter: {'user_template': '{ oops'}", ["formatter.user_template", "lone"]),
        ("model_repo: a/b\nformatter:\n  bot_template: '{message}\\n'", ["line 3", "double quotes"]),
        ("model_repo: a/b\nmodel_repo: c/d", ["'model_repo' is given twice"]),
        ('{"model_repo": "a/b", "model_repo": "c/d"}', ["'model_repo' is given twice"]),
        ("model_repo: hf.co/a/b/tree/v1\nrevision: v2", ["'v1'", "'v2'"]),
        ("model_repo: https://huggingface.co/datasets/a/b", ["not that of a model"]),
        ("model_repo: a/../b", ["model_repo should be a Hub repo"]),
        ("model_repo: a/b\nformatter: {'user_template': '" + "{message}" * 17 + "'}", ["more than 16 placeholders"]),
        ('{"model_repo": "a/b", "model_name": "a\\nb"}', ["model_name should be one line"]),
        ("revision: main", ["model_repo is required"]),
        ("", ["model_repo is required"]),
        ("owner/model", ["mapping"]),
        ("[1, 2]", ["mapping"]),
        ('{"model_repo": "a/b"', ["line 1"]),
        ('{"model_repo": "a/b", "model_name": "\\ud800"}', ["surrogate"]),
        ("a: &x [1]\nb:\n  - *x", ["alias"]),
    ],
)
def test_a_mistake_is_refused_by_name(text, named):
    message = refusal(text).message
    assert all(part in message for part in named), message


@pytest.mark.parametrize(
    "text", ["[" * 100_000, '{"a":' * 20_000, "a: " + "[" * 50_000, "a:\n" + "- " * 50_000 + "x"], ids=range(4)
)
def test_nesting_is_limited(text):
    assert "nested more than 16 deep" in refusal(text).message


@pytest.mark.parametrize(
    "text",
    [
        'a: "' + '\\"' * 120_000,
        "a: b" + " " * 250_000 + "c",
        "a:\n" + "- x\n" * 60_000,
        "a:\n" + "b: c\n  d: e\n" * 20_000,
    ],
    ids=range(4),
)
def test_the_largest_awkward_documents_are_refused(text):
    assert refusal(text).code in ("unreadable_submission", "invalid_submission")


def test_size_is_limited():
    assert refusal(b"#" * (MAX_BYTES + 1)).code == "too_large"


@pytest.mark.parametrize(
    "text", ["model_repo: a/b\nhf_token: hf_secret", "model_repo: a/b\nhf_auth_token: hf_secret x"]
)
def test_a_refusal_never_repeats_a_token(text):
    assert "hf_secret" not in refusal(text).message


@given(st.binary(max_size=60) | st.text("{}[]:,'\"\n -#&*!|\\ab1", max_size=40).map(str.encode))
def test_any_bytes_are_read_or_refused(data):
    assert refusal(data).code in ("unreadable_submission", "invalid_submission")


def test_changes_merge_into_presets_and_null_brings_a_default_back():
    base = {"model_repo": "a/b", "revision": "v1", "formatter": "chatml", "generation_params": {"top_k": 1}}
    changes = {"revision": None, "formatter": {"response_template": ""}, "generation_params": {"best_of": 2}}
    result = validate(merged(base, changes))
    assert (result.revision, result.generation_params.top_k, result.generation_params.best_of) == ("main", 1, 2)
    assert (result.formatter.response_template, result.formatter.user_template[:12]) == ("", "<|im_start|>")


@pytest.mark.parametrize(
    "text",
    [
        "\n  think: false\n  budget: 512\n  day: 2026-03-01\n  words: [True, 'false', \"no\", 007, 1.5, ~]",
        " {think: false, budget: 512, day: 2026-03-01, words: [true, 'false', 'no', 007, 1.5, null]}",
        " {'think': False, 'budget': 512, 'day': '2026-03-01', 'words': [True, 'false', 'no', '007', 1.5, None]}",
    ],
)
def test_a_templates_variables_keep_their_types_because_the_text_false_is_true_to_a_template(text):
    fields = read(f"model_repo: a/b\nrevision: 1.50\nchat_template_kwargs:{text}")
    expected = {"think": False, "budget": 512, "day": "2026-03-01", "words": [True, "false", "no", "007", 1.5, None]}
    assert (json.dumps(fields["chat_template_kwargs"]), fields["revision"]) == (json.dumps(expected), "1.50")


@pytest.mark.parametrize("text", ["\n  think: no", " {think: Off}"])
def test_a_variable_that_could_be_a_word_or_a_switch_is_refused(text):
    with pytest.raises(SubmissionError, match="write true or false, or put it in quotes"):
        read(f"model_repo: a/b\nchat_template_kwargs:{text}")


def test_a_copied_record_keeps_the_prompt_that_it_had():
    own = {"prompt_format": "chat_template"}
    assert read(f"{RECORD}\nprompt_format: chat_template")["formatter"] == "auto"
    assert read(json.dumps(FIELDS | own))["formatter"] == "auto"
    assert read(json.dumps(FIELDS | own | {"formatter": "gemma"}))["formatter"] == "gemma"
    assert read(f"{RECORD}\nprompt_format: formatter")["formatter"] == FIELDS["formatter"]
