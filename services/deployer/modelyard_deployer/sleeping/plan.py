"""Chooses the engines that go to sleep. Pure."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import NamedTuple

from modelyard.broker.buckets.rows import LastUse, last_chat
from modelyard.domain.engines.engine import Engine
from modelyard.domain.engines.ledger import Ledger
from modelyard.domain.submissions.state import State

# Long enough for the chats that woke an engine to reach it.
_LEAST_AWAKE = 2.0
# An evaluator notes its use every second.
_HELD_BY_EVALUATION = 3.0


class Idle(NamedTuple):
    engine_id: str
    seconds: float
    """Since a user last had a chat or a stage. Battles do not count, or they would keep sleepers out for ever."""
    quiet_seconds: float
    """The same, with battles and evaluations counted."""


def idleness(
    engine: Engine,
    live: list[State],
    uses: Mapping[str, LastUse],
    needed: Container[str],
    now: float,
    evaluated: Container[str] = (),
) -> Idle | None:
    """None if the engine may not sleep. It stays up for at least as long as it took to start.

    `evaluated` are the submissions that open evaluations need.
    """
    if engine.ready_at is None or not live or any(state.due or state.submission_id in needed for state in live):
        return None
    if now < engine.ready_at + max(engine.ready_at - (engine.started_at or engine.ready_at), _LEAST_AWAKE):
        return None
    own = [uses.get(name, LastUse()) for name in engine.user_ids]
    busy = max(engine.ready_at, *(use.at for use in own), *(one.history[-1].timestamp.timestamp() for one in live))
    lent = max(use.in_evaluation_at for use in own)
    if now < lent + _HELD_BY_EVALUATION:
        return None
    quiet = max(busy, lent, *(use.in_battle_at for use in own))
    if lent > busy or any(state.submission_id in evaluated for state in live):
        # The evaluation may be waiting for this room, so only live chats keep the engine from giving it up.
        busy = max(last_chat(uses.get(state.submission_id), state) for state in live)
    return Idle(engine.engine_id, max(now - busy, 0), max(now - quiet, 0))


def to_make_room(
    ledger: Ledger, idle: Iterable[Idle], stopping: Collection[str], admit: Callable[[Ledger], Ledger]
) -> list[str]:
    """On one machine: for each waiter in turn, the longest idle engines, but only those that it needs gone."""

    def placed_without(engine_id: str, gone: Collection[str]) -> int:
        entry = admit(Ledger(reservations=[one for one in ledger.reservations if one.engine_id not in gone])).find(
            engine_id
        )
        return entry.placed if entry else 0

    left = [one.engine_id for one in sorted(idle, key=lambda one: -one.seconds)]
    chosen: list[str] = []
    waiters = [entry for entry in ledger.reservations if entry.placed < entry.replicas]
    for name in (entry.engine_id for entry in waiters if entry.engine_id not in stopping):
        if not (victims := [other for other in left if other != name]) or name in chosen:
            continue
        best = placed_without(name, [*stopping, *chosen, *victims])
        if best <= placed_without(name, [*stopping, *chosen]):
            continue
        # Spare whichever can be spared, beginning with the one that was used last.
        for spared in reversed(victims):
            if placed_without(name, [*stopping, *chosen, *(other for other in victims if other != spared)]) == best:
                victims = [other for other in victims if other != spared]
        chosen += victims
        left = [other for other in left if other not in (name, *victims)]
    return chosen


def to_free_nodes(
    ledger: Ledger, idle: Iterable[Idle], unscheduled: Collection[str], freeing: Iterable[str | None]
) -> list[str]:
    """On a cluster: one engine for each whose pod finds no node, of the same kind of node.

    `freeing` has the kind of node of each engine that has just stopped, whose place may still be given out.
    """
    nodes = {entry.engine_id: entry.node for entry in ledger.reservations}
    lacking = Counter(nodes.get(name) for name in unscheduled) - Counter(freeing)
    chosen = []
    for name in (one.engine_id for one in sorted(idle, key=lambda one: -one.seconds)):
        if name not in unscheduled and lacking[nodes.get(name)] > 0:
            lacking[nodes.get(name)] -= 1
            chosen.append(name)
    return chosen
