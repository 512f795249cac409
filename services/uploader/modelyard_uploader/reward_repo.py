"""Finds the scorer for a submission's `reward_repo`: a live one, or else a new submission."""

import time
import uuid

from modelyard.broker.buckets.bucket import Bucket
from modelyard.broker.buckets.rows import SubmissionToken
from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.submissions.events import Submitted
from modelyard.domain.submissions.ids import submission_id
from modelyard.workers.stage import Job


async def scorer_for(events: EventLog, tokens: Bucket[SubmissionToken], job: Job, repo: str, token: str | None) -> str:
    """If two uploaders try the same free id, the one that loses finds and reuses the other's scorer."""
    asker, version = job.state.require(Submitted), 1
    developer = asker.developer_uid
    inherited = asker.model_dump(include={"developer_uid", "max_parameters"}, exclude_none=True)
    inherited |= {"private": True} if asker.private else {}
    wanted = Submitted(model_repo=repo, request_id=uuid.uuid4().hex, on_demand=True, **inherited)
    while True:
        name = submission_id(repo, version)
        state = await events.state(name)
        if not state.history:
            if token and wanted.request_id:
                lent = SubmissionToken(token=token, stored_at=time.time(), is_lent=True)
                await tokens.put(wanted.request_id, lent)
            if await events.append(name, wanted):
                job.log.info(f"Submitted its scorer as {name}")
                return name
            continue
        # Reuse only this developer's scorer: another developer's may come from a repo that this one cannot read.
        found = state.get(Submitted)
        if (
            state.live
            and found
            and (found.model_repo, found.revision, found.developer_uid) == (repo, "main", developer)
        ):
            job.log.info(f"Its scorer is {name}, which was submitted earlier")
            return name
        version += 1
