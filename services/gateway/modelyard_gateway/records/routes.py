"""Routes that read submissions."""

from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from modelyard.broker.projection.filters import SubmissionFilter
from modelyard.domain.submissions.events import FlaggedReply, Scored
from modelyard.domain.submissions.record import Record, Status
from modelyard_gateway.auth.roles import AdminOrDeveloper
from modelyard_gateway.http.bodies import Route
from modelyard_gateway.records.load_records import record_with_logs, records_of
from modelyard_gateway.records.tag_filters import TagFilters

router = APIRouter(prefix="/models", tags=["Submissions"], route_class=Route)
_SEARCH = "Words that must all be in the id, repo, base, name, owner or tags. A Hub URL stands for its repo."


class LoggedEvent(BaseModel):
    event: str
    timestamp: datetime
    body: dict[str, Any] | None


@router.get("/")
async def list_submissions(
    caller: AdminOrDeveloper,
    request: Request,
    response: Response,
    tags: TagFilters,
    status: Status | None = None,
    error_code: str | None = None,
    model_repo: str | None = None,
    base_repo: Annotated[str | None, Query(description="Only adapters of this base model.")] = None,
    developer_uid: str | None = None,
    everyones: Annotated[bool, Query(description="For a developer: also the others' that are not private.")] = False,
    search: Annotated[str | None, Query(max_length=200, description=_SEARCH)] = None,
    since: Annotated[datetime | None, Query(description="UTC unless it has a zone.")] = None,
    until: datetime | None = None,
    replayed: Annotated[bool | None, Query(description="Whether it has been resubmitted.")] = None,
    before: Annotated[int | None, Query(ge=0, lt=2**62, description="Set by the Link header.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    records: Annotated[bool, Query(description="Give records without logs, in place of statuses.")] = False,
) -> dict[str, Status] | dict[str, Record]:
    """Submissions, newest first. A developer gets their own."""
    context, viewer = caller.context, caller.viewer
    since, until = (moment and moment.replace(tzinfo=moment.tzinfo or UTC) for moment in (since, until))
    owner = developer_uid or (None if everyones else viewer)
    await context.projection.catch_up()
    selection = SubmissionFilter(
        status, error_code, model_repo, since, until, replayed, before, owner, viewer, search, base_repo, tags=tags
    )
    states, last = context.projection.page(selection, limit)
    if last is not None:
        response.headers["Link"] = f'<{request.url.include_query_params(before=last)}>; rel="next"'
    if records:
        return {record.submission_id: record for record in await records_of(caller, states)}
    return {state.submission_id: state.status for state in states}


@router.get("/{submission_id}")
async def read_record(
    caller: AdminOrDeveloper,
    submission_id: str,
    logs_after: Annotated[int, Query(ge=0, lt=2**62, description="Leave out log lines up to this sequence.")] = 0,
) -> Record:
    """All that is known of a submission. Only its owner and admins get its logs."""
    return await record_with_logs(caller, await caller.readable(submission_id), logs_after)


@router.get("/{submission_id}/flagged")
async def read_flagged(caller: AdminOrDeveloper, submission_id: str) -> list[FlaggedReply]:
    """The replies that lowered its family-friendly score."""
    scored = (await caller.own(submission_id)).get(Scored)
    return scored.flagged if scored else []


@router.get("/{submission_id}/events")
async def read_events(caller: AdminOrDeveloper, submission_id: str) -> list[LoggedEvent]:
    """Its events. One that cannot be read has a null body, because a refused `submitted` may hold a token."""
    state = await caller.own(submission_id)
    return [
        LoggedEvent(
            event=stored.name,
            timestamp=stored.timestamp,
            body=event.model_dump(mode="json") if (event := state.events.get(stored.name)) else None,
        )
        for stored in state.history
    ]
