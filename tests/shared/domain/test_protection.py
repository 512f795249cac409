import time

from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.overrides import Overrides, wanted_replicas
from modelyard.domain.submissions.protection import Protections
from tests.support.samples import checked, deployed, serving, state_of, submitted, uploaded

SCORER = state_of(submitted(), uploaded(kind="scorer"), deployed(), checked(), submission_id="scorer")


def test_a_pin_an_alias_a_user_and_a_setting_each_protect():
    user = state_of(submitted(reward_model="reward"), submission_id="user")
    protections = Protections(
        {"scorer": Overrides(pinned=True)}, {"reward": "scorer", "prod": "user"}, [SCORER, user], ["scorer"]
    )
    assert protections.of(SCORER) == [
        "pinned",
        "named by the alias reward",
        "the scorer of user",
        "the scorer of the operator's settings",
    ]


def test_a_user_that_has_ended_protects_nothing():
    user = state_of(submitted(reward_model="scorer"), ev.TeardownRequested(), submission_id="user")
    assert Protections({"user": Overrides(pinned=True)}, {"prod": "user"}, [SCORER, user], []).of(SCORER) == []


def test_a_chat_model_is_not_protected_by_being_named_as_a_scorer():
    user = state_of(submitted(reward_model="a"), submission_id="user")
    assert Protections({}, {}, [user], ["a"]).of(state_of(*serving())) == []


def test_a_replaced_model_is_protected_for_as_long_as_it_is_kept():
    kept = [Protections({"a": Overrides(kept_until=time.time() + seconds)}, {}) for seconds in (3600, -1)]
    assert [one.of(state_of(*serving())) for one in kept] == [["kept for a rollback"], []]


def test_the_last_scale_decides_the_replicas():
    overrides = (None, Overrides(pinned=True), Overrides(replicas=1))
    assert [wanted_replicas(submitted(replicas=3), one) for one in overrides] == [3, 3, 1]


def test_a_submission_has_an_engine_from_deployed_and_takes_requests_from_checked_until_it_ends():
    events = [*serving()[:4], ev.Deactivated()]
    states = [state_of(*events[:count]) for count in range(1, 6)]
    assert [state.has_engine for state in states] == [False, False, True, True, False]
    assert [state.takes_requests for state in states] == [False, False, False, True, False]
