"""Decides which engine a submission may join. Pure.

Sampling, the formatter and the chat template are applied by the gateway, so they never matter here.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from modelyard.domain.engines.engine import Engine, Setup, User
from modelyard.domain.engines.sizing import ADAPTER_RANKS, ADAPTER_SLOTS, MIB, Hardware, kv_cache_for
from modelyard.domain.submissions.events import Adapter
from modelyard.errors import SubmissionError

MOST_USERS = 128
# What adapters may take of the overhead of a built-in engine that was started without slots for them.
_SPARE_FOR_ADAPTERS = 128 * MIB


class Newcomer(NamedTuple):
    user: User
    needs: Setup
    """Exactly what it needs, with no room for others."""
    is_private: bool = False
    is_dedicated: bool = False
    alias: str | None = None


Guarded = Mapping[str, list[str]]
"""The submissions that are pinned or aliased, each with its aliases."""


def choose_engine(engines: Iterable[Engine], new: Newcomer, guarded: Guarded, hardware: Hardware) -> Engine | None:
    """The engine of the model that it is to replace, or else the one that can answer soonest."""
    return min(
        (engine for engine in engines if may_join(engine, new, guarded, hardware)),
        key=lambda engine: (
            guarded.keys().isdisjoint(engine.user_ids),
            engine.phase != "awake",
            not engine.answered,
            engine.since,
        ),
        default=None,
    )


def may_join(engine: Engine, new: Newcomer, guarded: Guarded, hardware: Hardware) -> bool:
    if engine.phase == "condemned" or engine.is_dedicated or new.is_dedicated or len(engine.users) >= MOST_USERS:
        return False
    if any(new.alias not in guarded[name] for name in engine.user_ids if name in guarded):
        return False
    owners = {user.owner for user in engine.users} if new.is_private else set()
    if not {*owners, *filter(None, [engine.private_to])} <= {new.user.owner}:
        return False
    return _suffices(engine.setup, new.needs, hardware) and _takes(engine, new.needs.adapter, hardware)


def joined(engine: Engine, new: Newcomer) -> Engine:
    private_to = new.user.owner if new.is_private else engine.private_to
    return engine.with_(users=[*engine.users, new.user], private_to=private_to)


def _suffices(has: Setup, needs: Setup, hardware: Hardware) -> bool:
    same = ("artifact", "kind", "hardware", "image", "arguments")
    if any(getattr(has, name) != getattr(needs, name) for name in same) or has.context_length < needs.context_length:
        return False
    try:
        kv_cache = max(has.fit(hardware).need.kv_cache, kv_cache_for(has.size, has.params, 1))
    except SubmissionError:
        return False
    return kv_cache_for(needs.size, needs.params, 1) <= kv_cache


def _takes(engine: Engine, adapter: Adapter | None, hardware: Hardware) -> bool:
    """An engine must have been started for adapters, except for a built-in one on this machine."""
    if adapter is None or engine.setup.adapter_rank:
        return adapter is None or adapter.rank <= (engine.setup.adapter_rank or 0)
    is_small = adapter.rank <= ADAPTER_RANKS[0] and 4 * ADAPTER_SLOTS * adapter.parameters <= _SPARE_FOR_ADAPTERS
    return is_small and hardware.engine == "builtin" and not (hardware.nodes or engine.is_adopted)
