"""The versions of a submission's repo or folder, and what changed in each."""

from typing import NamedTuple

from modelyard.broker.projection.filters import SubmissionFilter
from modelyard.domain.submissions.differences import Difference, changes_in
from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.record import Record
from modelyard.domain.submissions.state import State
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.records.build_record import record_of

PAGE = 50


class Versions(NamedTuple):
    """One page of them, newest first."""

    records: list[Record]
    changes: dict[str, list[Difference]]
    partial: set[str]
    """Those that come after no version with a resolved recipe, or have none themselves."""
    offset: int
    total: int


async def versions_of(caller: Caller, state: State, offset: int | None) -> Versions:
    """Without an offset, or with one past the end, the page that has the submission itself."""
    if (submitted := state.get(Submitted)) is None or state.is_twin:
        return Versions([], {}, set(), 0, 0)
    projection = caller.context.projection
    await projection.catch_up()
    names = projection.ids(SubmissionFilter(model_repo=submitted.model_repo, viewer=caller.viewer, twins=False))
    if offset is None or offset >= len(names):
        offset = names.index(state.submission_id) // PAGE * PAGE if state.submission_id in names else 0
    states = list(map(projection.state, names[offset : offset + PAGE]))
    # The last row needs the version before it, and if that was never resolved, one that was.
    for older in map(projection.state, names[offset + PAGE : offset + 2 * PAGE]):
        states.append(older)
        if older.get(Uploaded) or older.require(Submitted).imported:
            break
    standings = await caller.context.buckets.ratings.standings()
    records = [record_of(one, None, standings.get(one.submission_id)) for one in states]
    changes = changes_in([record.model_dump(mode="json") for record in records])
    resolved = [record.submission_id for record in records if record.artifact]
    partial = changes.keys() - set(resolved[:-1])
    return Versions(records[:PAGE], changes, partial, offset, len(names))
