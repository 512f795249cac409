from modelyard.broker.buckets.rows import LastUse
from modelyard.domain.engines.ledger import Ledger, Reservation
from modelyard.domain.engines.sizing import GIB, Device, Hardware, Need
from modelyard_deployer.placement import admit
from modelyard_deployer.sleeping.plan import Idle, idleness, to_free_nodes, to_make_room
from tests.deployer.test_sharing_rules import engine
from tests.support import samples

TWO = Hardware(
    engine="vllm", devices=[Device(id=name, name="L4", memory=10 * GIB, total_memory=10 * GIB) for name in "01"]
)
THEN = samples.MOMENT.timestamp()


def entry(name, gib, device=None, node=None):
    return Reservation(
        engine_id=name, need=Need(1, gib * GIB, 0), replicas=1, since=0, devices=device and [[device]], node=node
    )


def evicted(entries, idle, stopping=()):
    """`idle` has the longest idle first."""
    ages = [Idle(name, 100 - number, 0) for number, name in enumerate(idle)]
    return to_make_room(Ledger(reservations=entries), reversed(ages), stopping, lambda rest: admit(rest, TWO, 0, 600))


def test_the_longest_idle_engines_sleep_but_only_those_that_make_room():
    full = [entry("a", 5, "0"), entry("b", 5, "0"), entry("c", 5, "1"), entry("d", 5, "1")]
    assert evicted(full, "abcd") == []
    assert evicted([*full, entry("new", 5)], "cabd") == ["c"]
    assert evicted([*full, entry("new", 10)], "acdb") == ["c", "d"]
    assert evicted([*full, entry("new", 10)], "ac") == []
    assert evicted([*full, entry("new", 5), entry("next", 5)], "abcd") == ["a", "b"]
    assert evicted([*full, entry("huge", 10), entry("small", 5)], "ac") == ["a"]


def test_an_engine_that_is_stopping_already_counts_as_room():
    full = [entry("a", 10, "0"), entry("b", 10, "1"), entry("new", 10)]
    assert evicted(full, "b", stopping=["a"]) == []
    assert evicted([*full, entry("next", 10)], "b", stopping=["a"]) == ["b"]


def test_on_a_cluster_one_engine_of_the_same_kind_of_node_sleeps_for_each_unscheduled_one():
    nodes = {"a": "L4", "b": "H100", "c": "H100", "new": "H100"}
    ledger = Ledger(reservations=[entry(name, 1, "0", node) for name, node in nodes.items()])
    idle = [Idle("c", 1, 0), Idle("b", 2, 0), Idle("a", 3, 0)]
    assert [to_free_nodes(ledger, idle, ["new"], freeing) for freeing in ([], ["L4"], ["H100"])] == [["b"], ["b"], []]


def test_an_engine_is_idle_from_its_last_chat_or_stage_and_battles_count_only_for_the_timeout():
    ready, serving = engine("a", started_at=THEN - 70, ready_at=THEN - 10), [samples.state_of(*samples.serving())]
    assert idleness(ready, serving, {}, (), THEN + 100) == Idle("a", 100, 100)
    assert idleness(ready, serving, {"a": LastUse(at=THEN + 30, in_battle_at=THEN + 90)}, (), THEN + 100) == Idle(
        "a", 70, 10
    )
    assert idleness(ready, serving, {}, ["a"], THEN + 100) is None
    assert idleness(ready, [samples.state_of(*samples.serving()[:-1])], {}, (), THEN + 100) is None
    assert idleness(ready.with_(ready_at=None), serving, {}, (), THEN + 100) is None
    # It took 60 s to start, and so it stays for as long.
    assert [bool(idleness(ready, serving, {}, (), THEN + later)) for later in (49, 50)] == [False, True]


def test_an_evaluation_holds_an_engine_while_it_uses_it_and_after_that_only_live_chats_do():
    ready, serving = engine("a", started_at=THEN - 11, ready_at=THEN - 10), [samples.state_of(*samples.serving())]

    def idle(evaluated=(), **use):
        return idleness(ready, serving, {"a": LastUse(**use)}, (), THEN + 100, evaluated)

    assert idle(in_evaluation_at=THEN + 99) is None
    assert idle(in_evaluation_at=THEN + 90, at=THEN + 30) == Idle("a", 70, 10)
    # A use before its last event was the checker's.
    assert idle(in_evaluation_at=THEN + 90, at=THEN - 1).seconds > 10**9
    assert (idle(["a"]).seconds > 10**9, idle(["another"]).seconds) == (True, 100)
