import pytest

from modelyard.artifacts.store import OpenUpload
from modelyard.broker.buckets.artifacts import ArtifactEntry
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.overrides import Overrides
from modelyard_reaper.plan import Inventory, plan_sweep
from tests.support.samples import MOMENT, REF, serving, state_of, submitted, uploaded

NOW = MOMENT.timestamp() + 100
A = frozenset({"a"})


def planned(*events, grace=60, retention=50, **found):
    inventory = Inventory(**{"now": NOW, "states": {"a": state_of(*events)}, "stored": {}} | found)
    return [(task.kind, "unknown" if task.unknown else task.stage) for task in plan_sweep(inventory, grace, retention)]


def entry(**fields):
    return {REF.address: ArtifactEntry(**{"generation": 1, "state": "ready", "users": []} | fields)}


def test_an_attached_adapter_is_in_use_like_its_base():
    ref = ev.ArtifactRef(address="cd" * 16, generation=1)
    adapter = ev.Adapter(artifact=ref, uri="s3://a/", rank=4, parameters=8, parameters_per_rank=2)
    assert planned(submitted(), uploaded(adapter=adapter), stored={REF: 1, ref: 1}) == []


def test_what_a_live_submission_holds_is_left_alone():
    held = {"engines": A, "reserved": A, "entries": entry(users=["a"]), "stored": {REF: 1}, "cached": (REF,)}
    assert planned(*serving(), retention=0, **held) == []


@pytest.mark.parametrize("remains", [{"engines": A}, {"reserved": A}, {"entries": entry(users=["a"])}])
@pytest.mark.parametrize("ending", [ev.Failed(), ev.TornDown()])
def test_remains_of_an_ended_submission_are_removed(ending, remains):
    assert planned(submitted(), ending, **remains) == [("clean_up", None)]
    assert planned(submitted(), ending) == []


def test_a_model_that_a_selftest_left_behind_is_torn_down_after_two_hours():
    events = (submitted(selftest=True), *serving()[1:])
    assert planned(*events, reserved=A) == []
    assert planned(*events, reserved=A, now=NOW + 7200) == [("request_teardown", None)]
    assert planned(*serving(), reserved=A, now=NOW + 7200) == []


def test_what_the_log_does_not_know_is_only_reported():
    assert planned(engines=A, stored={REF: 1}) == [("clean_up", "unknown"), ("delete_artifact", "unknown")]


def test_an_artifact_in_use_is_safe_even_if_the_registry_has_lost_it():
    assert planned(*serving(), reserved=A, stored={REF: 1}) == []
    assert planned(*serving(), reserved=A, stored={REF: 1}, entries=entry(idle_since=0)) == []


def test_a_deactivated_submission_is_torn_down_after_its_grace():
    assert planned(*serving(), ev.Deactivated(), grace=101, engines=A) == []
    assert planned(*serving(), ev.Deactivated(), grace=99, engines=A) == [("request_teardown", None)]


def test_a_stalled_stage_is_woken_but_not_one_that_waits_for_room():
    assert planned(submitted(), stalled=A) == [("wake", "upload")]
    assert planned(submitted(), ev.TeardownRequested(), stalled=A, engines=A) == [("wake", "reap")]
    assert planned(submitted(), uploaded(), stalled=A) == [("wake", "deploy")]
    assert planned(submitted(), uploaded(), stalled=A, reserved=A) == []
    assert planned(*serving()) == [("wake", "restore")]
    assert planned(*serving()[:4], stalled=A, reserved=A) == [("wake", "profile")]
    assert planned(*serving()[:5], stalled=A, reserved=A) == [("wake", "score")]
    assert planned(*serving()[:4], stalled=A) == [("wake", "restore")]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"idle_since": NOW - 49}, []),
        ({"idle_since": NOW - 51}, [("delete_artifact", None)]),
        ({"idle_since": NOW, "state": "building"}, [("delete_artifact", None)]),
        ({"idle_since": NOW, "state": "deleting"}, [("delete_artifact", None)]),
        ({"idle_since": NOW, "generation": 2}, [("delete_artifact", None)]),
    ],
)
def test_an_unused_artifact_goes_when_expired_half_built_or_superseded(fields, expected):
    assert planned(entries=entry(**fields), stored={REF: 1}) == expected


def test_a_multipart_upload_is_aborted_only_once_its_artifact_is_finished():
    found = {"uploads": (OpenUpload(REF, "key", "id"),)}
    assert planned(submitted(), entries=entry(users=["a"], state="building"), **found) == []
    assert planned(submitted(), entries=entry(users=["a"]), **found) == [("abort_upload", None)]


def test_a_cached_copy_goes_with_its_artifact_but_not_while_the_store_is_silent():
    assert planned(cached=(REF,)) == [("evict", None)]
    assert planned(cached=(REF,), stored=None) == []


def test_a_token_that_no_live_submission_came_with_is_dropped_after_a_while():
    assert planned(submitted(request_id="r"), tokens={"r": 0, "fresh": NOW}) == []
    assert planned(submitted(request_id="r"), ev.Failed(), tokens={"r": 0}) == [("drop_token", None)]


@pytest.mark.parametrize(
    ("user", "found", "is_kept"),
    [
        ([submitted(reward_repo="owner/model")], {}, True),
        ([submitted(reward_repo="owner/model"), uploaded(reward_model="a")], {}, True),
        ([submitted(reward_repo="owner/model"), uploaded(reward_model="a"), ev.Failed()], {}, False),
        ([submitted()], {}, False),
        ([submitted()], {"grace": 101}, True),
        ([submitted()], {"aliases": {"judge": "a"}}, True),
        ([submitted()], {"overrides": {"a": Overrides(pinned=True)}}, True),
        ([submitted()], {"operators_scorers": ("a",)}, True),
    ],
)
def test_a_scorer_that_came_with_a_reward_repo_goes_with_its_last_user(user, found, is_kept):
    states = {"a": state_of(submitted(on_demand=True)), "b": state_of(*user, submission_id="b")}
    assert planned(states=states, **found) == ([] if is_kept else [("request_teardown", None)])
