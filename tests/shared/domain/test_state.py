import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.state import Stored, fold
from tests.support.samples import MOMENT, checked, deployed, log_of, serving, state_of, submitted, uploaded

LATER = [
    *serving()[1:],
    ev.Failed(),
    ev.Deactivated(),
    ev.TeardownRequested(),
    ev.TornDown(),
]
RANK = ["pending", "deployed", "inactive", "failed", "torndown"]
some_events = st.lists(st.sampled_from(LATER), unique_by=type).map(lambda later: [submitted(), *later])


@given(some_events, st.data())
def test_order_and_duplicates_make_no_difference(events, data):
    repeated = data.draw(st.lists(st.sampled_from(events)))
    one, other = state_of(*events), state_of(*data.draw(st.permutations(events + repeated)))
    assert (other.status, other.due, other.events, other.ended) == (one.status, one.due, one.events, one.ended)


@given(some_events, st.sampled_from(LATER))
def test_a_further_event_never_takes_a_submission_back(events, further):
    before, after = state_of(*events), state_of(*events, further)
    assert RANK.index(after.status) >= RANK.index(before.status)
    assert after.ended >= before.ended
    assert after.live <= before.live


@given(st.sampled_from(list(ev.EVENTS)), st.binary(max_size=64) | st.sampled_from([b"{}", b"null", b"[" * 5000]))
def test_no_body_breaks_the_fold(name, body):
    state = fold("a", [Stored(name, body, MOMENT, 0), *log_of(submitted())])
    assert name in state.events or state.defect


@pytest.mark.parametrize(
    ("events", "status", "due"),
    [
        ([], "pending", "upload"),
        ([uploaded()], "pending", "deploy"),
        ([uploaded(), deployed()], "pending", "check"),
        ([uploaded(), deployed(), checked()], "deployed", "profile"),
        ([uploaded(), deployed(), checked(), ev.Profiled()], "deployed", "score"),
        (serving(), "deployed", None),
        ([*serving()[:-1], ev.Scored(rejection="rude")], "deployed", "score"),
        ([*serving()[:-1], ev.Scored(rejection="rude"), ev.Deactivated()], "inactive", None),
        ([uploaded(), ev.Deactivated()], "inactive", None),
        ([ev.TeardownRequested()], "inactive", "reap"),
        ([ev.Deactivated(), ev.Failed()], "failed", "reap"),
        ([ev.Failed(), ev.TeardownRequested(), ev.TornDown()], "torndown", None),
    ],
)
def test_status_and_due_stage(events, status, due):
    state = state_of(submitted(), *events)
    assert (state.status, state.due) == (status, due)


def test_a_measurement_that_cannot_be_read_is_null_and_fails_nothing():
    state = fold("a", [*log_of(*serving()[:-1]), Stored("scored", b'{"perplexity": "low"}', MOMENT, 9)])
    assert (state.due, state.defect, state.require(ev.Scored).perplexity) == (None, None, None)
    assert "perplexity" in state.require(ev.Scored).reason


def test_imported_history_is_torn_down_from_the_start():
    state = state_of(submitted(imported=True))
    assert (state.status, state.due) == ("torndown", None)


def test_nothing_is_due_without_a_submission():
    state = state_of(uploaded(), ev.TeardownRequested())
    assert (state.exists, state.due, state.ended) == (False, None, False)


def test_unknown_events_and_fields_are_ignored_at_any_depth():
    body = json.loads(uploaded().encode()) | {"new": 1, "schema_version": 2}
    body["generation_params"]["newer"] = 2
    log = [
        *log_of(submitted()),
        Stored("uploaded", json.dumps(body).encode(), MOMENT, 2),
        Stored("blessed", b"", MOMENT, 3),
    ]
    state = fold("a", log)
    assert (state.due, state.defect, len(state.history)) == ("deploy", None, 2)


def test_the_defaults_of_version_1():
    event = fold("a", [Stored("submitted", b'{"model_repo": "a/b"}', MOMENT, 1)]).require(ev.Submitted)
    assert event.model_dump() == {
        "schema_version": 1,
        "model_repo": "a/b",
        "revision": "main",
        "model_name": None,
        "quantization_mode": "auto",
        "formatter": "auto",
        "generation_params": {
            "temperature": 1.0,
            "top_p": 1.0,
            "min_p": 0.0,
            "top_k": 40,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "repetition_penalty": 1.0,
            "stopping_words": ["\n"],
            "max_input_tokens": 1024,
            "best_of": 8,
            "max_output_tokens": 64,
        },
        "reward_model": "default",
        "reward_repo": None,
        "reward_formatter": "auto",
        "alias": None,
        "replace": False,
        "keep_previous": None,
        "evaluate": None,
        "calibration": None,
        "fidelity": False,
        "resolved_judge": None,
        "preset": None,
        "chat_template_kwargs": None,
        "artifact_of": None,
        "rollback": False,
        "replicas": 1,
        "dedicated": False,
        "adapter_mode": "auto",
        "base_repo": None,
        "base_revision": None,
        "hardware": None,
        "engine_image": None,
        "engine_args": None,
        "developer_uid": "admin",
        "request_id": None,
        "replay_of": None,
        "imported": False,
        "on_demand": False,
        "twin_of": None,
        "selftest": False,
        "tags": None,
        "private": None,
        "past": None,
        "max_parameters": None,
    }


def test_a_choice_can_be_told_from_a_default_after_the_log():
    event = state_of(submitted(generation_params={"best_of": 8})).require(ev.Submitted)
    assert event.generation_params.model_fields_set == {"best_of"}


def test_a_token_in_a_bare_event_is_refused_and_not_repeated():
    defect = fold("a", [Stored("submitted", b'{"model_repo": "a/b", "hf_auth_token": "hf_secret"}', MOMENT, 1)]).defect
    assert "hf_auth_token" in defect.message
    assert "hf_secret" not in defect.message
