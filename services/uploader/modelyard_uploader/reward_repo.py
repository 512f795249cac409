"""Finds the scorer for a submission's `reward_repo`: a live one, or else a new submission."""

import time
import uuid

from modelyard.broker.buckets.bucket import Bucket
from modelyard.broker.buckets.rows import SubmissionToken
from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.ids import submission_id
from modelyard.domain.submissions.recipe import ModelKind
from modelyard.domain.submissions.scorers import is_reusable, submission_of_scorer
from modelyard.workers.stage import Job


async def scorer_for(
    events: EventLog,
    tokens: Bucket[SubmissionToken],
    job: Job,
    token: SubmissionToken | None,
    kind: ModelKind,
    earlier: Uploaded | None,
) -> str | None:
    """If two uploaders try the same free id, the one that loses finds and reuses the other's scorer."""
    asker, version = job.state.require(Submitted), 1
    if (repo := asker.reward_repo) is None or kind != "chat":
        return None
    # A rollback needs the very weights that its scorer had, whatever the repo holds now.
    exact = (
        (await events.state(earlier.reward_model)).get(Uploaded)
        if asker.rollback and earlier and earlier.reward_model
        else None
    )
    as_before = {}
    if exact and earlier:
        as_before = {"artifact_of": earlier.reward_model, "rollback": True, "revision": exact.commit or "main"}
    wanted = submission_of_scorer(asker, request_id=uuid.uuid4().hex, **as_before)
    while True:
        name = submission_id(repo, version)
        state = await events.state(name)
        if not state.history:
            if token and wanted.request_id:
                lent = token.model_copy(update={"stored_at": time.time(), "is_lent": True})
                await tokens.put(wanted.request_id, lent)
            if await events.append(name, wanted):
                job.log.info(f"Submitted its scorer as {name}")
                return name
            continue
        found, stored = state.get(Submitted), state.get(Uploaded)
        is_alike = True
        if found and exact:
            is_alike = found.artifact_of == wanted.artifact_of or bool(stored and stored.artifact == exact.artifact)
        if is_alike and is_reusable(state, asker, any_weights=bool(exact)):
            job.log.info(f"Its scorer is {name}, which was submitted earlier")
            return name
        version += 1
