"""A rollback has the weights and the recipe of an earlier submission, so it is checked but not measured again."""

from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.submissions.events import Submitted
from modelyard.domain.submissions.state import E
from modelyard.workers.stage import Job


async def earlier_result(events: EventLog, job: Job, kind: type[E]) -> E | None:
    submitted = job.state.require(Submitted)
    if not (submitted.rollback and submitted.artifact_of):
        return None
    if result := (await events.state(submitted.artifact_of)).get(kind):
        job.log.info(f"Reusing the {job.stage} of {submitted.artifact_of}")
    return result
