import json

import pytest

from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.state import fold
from tests.support import samples

LATER = {"model_repo": "owner/model", "alias": "prod", "dedicated": True, "generation_params": {"top_a": 1, "top_k": 7}}


def state_with(body, *events):
    first, *rest = samples.log_of(samples.submitted(), *events)
    return fold("a", [first._replace(body=json.dumps(body).encode()), *rest])


def test_a_serving_model_keeps_serving_whatever_its_submission_has_gained():
    state = state_with(LATER | {"quantization_mode": "w2a16"}, *samples.serving()[1:])
    assert (state.defect, state.takes_requests, state.wants("promote")) == (None, True, True)
    assert state.require(ev.Submitted).generation_params.top_k == 7


@pytest.mark.parametrize(
    ("more", "is_refused"),
    [
        ({}, True),
        ({"request_id": "1"}, False),
        ({"request_id": "1", "hf_auth_token": "hf_secret"}, True),
        ({"request_id": "1", "replicas": 0}, True),
    ],
)
def test_a_new_submission_is_read_strictly_except_for_fields_that_a_gateway_accepted(more, is_refused):
    assert bool(state_with(LATER | more).defect) == is_refused


def test_a_newer_schema_version_is_no_defect_even_if_it_cannot_be_read():
    for body in (LATER, {"source": {"repo": "owner/model"}}):
        state = state_with(body | {"schema_version": ev.SCHEMA_VERSION + 1}, *samples.serving()[1:])
        assert (state.is_from_newer_release, state.defect, state.live) == (True, None, True)
        assert state.wants("promote") == ("alias" in body)


def test_what_cannot_be_read_never_makes_a_submission_public():
    assert state_with({"model_repo": "a/b", "private": "team"}, samples.uploaded()).is_private


def test_new_fields_and_their_version_are_written_only_when_used():
    assert json.loads(samples.submitted().encode()) == {"model_repo": "owner/model"}
    assert b"unchecked" not in ev.Scored().encode()
    written = json.loads(samples.submitted(alias="prod", replace=True, keep_previous="90m").encode())
    assert (written["schema_version"], written["keep_previous"]) == (2, 5400)


@pytest.mark.parametrize(
    "fields",
    [
        {"preset": "api"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"generation_params": {"overflow": "refuse"}},
        {"generation_params": {"max_context_tokens": 512}},
    ],
)
def test_a_recipe_that_an_older_worker_would_ignore_has_version_2(fields):
    assert (
        json.loads(samples.submitted(**fields).encode()) == {"model_repo": "owner/model", "schema_version": 2} | fields
    )


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"messages": [], "tools": []}, "may not set messages, tools"),
        ({"style": "x" * 20_000}, "the limit is 16384"),
        (json.loads('{"a":' * 9 + "1" + "}" * 9), "nested more than 8 deep"),
        ({"effort": float("nan")}, "only what JSON can"),
    ],
)
def test_chat_template_kwargs_are_bounded(kwargs, cause):
    assert cause in state_with({"model_repo": "a/b", "chat_template_kwargs": kwargs}).defect.message


@pytest.mark.parametrize(
    ("fields", "version"),
    [
        ({"chat_template": {"source": "Unused"}}, 1),
        ({"chat_template": {"source": "Used"}, "prompt_format": "chat_template"}, 2),
        ({"generation_params": {"overflow": "refuse"}}, 2),
        ({"generation_params": {"max_context_tokens": 512}}, 2),
    ],
)
def test_an_upload_has_version_2_only_if_an_older_worker_would_serve_it_differently(fields, version):
    assert json.loads(samples.uploaded(**fields).encode())["schema_version"] == version
