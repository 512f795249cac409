"""Lists the models that could be retired, and what protects each of them."""

import time

from modelyard.domain.submissions.events import Checked, Uploaded
from modelyard.domain.submissions.protection import Protections
from modelyard.settings import Settings
from modelyard_arena.buckets import Buckets
from modelyard_arena.retirement import RetirementCandidate


async def retirement_candidates(
    protections: Protections, buckets: Buckets, settings: Settings
) -> list[RetirementCandidate]:
    candidates, now = [], time.time()
    for state in protections.submissions:
        name, checked = state.submission_id, state.stored(Checked)
        if state.due or not checked or state.is_temporary:
            continue
        endpoints = await buckets.endpoints.get(name)
        battles = state.require(Uploaded).kind == "chat" and bool(endpoints and endpoints.urls)
        # Ratings are measured from the anchor, so the arena never retires it. This protection applies only here.
        spared_as = "the anchor" if name == settings.anchor_model else next(iter(protections.of(state)), None)
        candidates.append(RetirementCandidate(name, now - checked.timestamp.timestamp(), battles, spared_as))
    return candidates
