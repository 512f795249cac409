"""Finds the scorer for a submission's `reward_repo`: a live one, or else a new submission."""

import time
import uuid

from modelyard.broker.buckets.bucket import Bucket
from modelyard.broker.buckets.rows import SubmissionToken
from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.ids import submission_id
from modelyard.domain.submissions.recipe import ModelKind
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
    repo, developer = asker.reward_repo, asker.developer_uid
    if repo is None or kind != "chat":
        return None
    inherited = asker.model_dump(include={"developer_uid", "max_parameters"}, exclude_none=True)
    inherited |= {"private": True} if asker.private else {}
    # A rollback needs the very weights that its scorer had, whatever the repo holds now.
    exact = (
        (await events.state(earlier.reward_model)).get(Uploaded)
        if asker.rollback and earlier and earlier.reward_model
        else None
    )
    if exact and earlier:
        inherited |= {"artifact_of": earlier.reward_model, "rollback": True, "revision": exact.commit or "main"}
    wanted = Submitted(model_repo=repo, request_id=uuid.uuid4().hex, on_demand=True, **inherited)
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
        # Reuse only this developer's scorer: another developer's may come from a repo that this one cannot read.
        found, stored = state.get(Submitted), state.get(Uploaded)
        if found and exact:
            is_alike = found.artifact_of == wanted.artifact_of or bool(stored and stored.artifact == exact.artifact)
        else:
            is_alike = bool(found and found.revision == "main" and not found.artifact_of)
        if state.live and is_alike and found and (found.model_repo, found.developer_uid) == (repo, developer):
            job.log.info(f"Its scorer is {name}, which was submitted earlier")
            return name
        version += 1
