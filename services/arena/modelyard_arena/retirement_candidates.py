"""Who could be retired, and what spares each."""

import time

from modelyard.domain.submissions.events import Checked, Uploaded
from modelyard.domain.submissions.scorers import users_of
from modelyard.domain.submissions.state import State
from modelyard.settings import Settings
from modelyard_arena.buckets import Buckets
from modelyard_arena.retirement import RetirementCandidate


async def retirement_candidates(live: list[State], buckets: Buckets, settings: Settings) -> list[RetirementCandidate]:
    aliases, candidates = await buckets.aliases.targets(), []
    now = time.time()
    for state in live:
        name, checked = state.submission_id, state.stored(Checked)
        if state.due or not checked:
            continue
        is_chat, overrides = state.require(Uploaded).kind == "chat", await buckets.overrides.get(name)
        endpoints = await buckets.endpoints.get(name)
        users = [] if is_chat else users_of(state, live, aliases, settings.operators_scorers)
        holders = [
            *(["the anchor"] if name == settings.anchor_model else []),
            *(["pinned"] if overrides and overrides.pinned else []),
            *(f"named by the alias {alias}" for alias, target in aliases.items() if target == name),
            *(f"the scorer of {user}" for user in users),
        ]
        age, battles = now - checked.timestamp.timestamp(), is_chat and bool(endpoints and endpoints.urls)
        candidates.append(RetirementCandidate(name, age, battles, next(iter(holders), None)))
    return candidates
