"""Routes that read submissions."""

from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from modelyard.broker.projection import Selection
from modelyard.broker.rows import Presence
from modelyard.domain.events import FlaggedReply, Scored
from modelyard.domain.record import Record
from modelyard.domain.rewards import scorer_named_by
from modelyard.domain.state import State, Status
from modelyard_gateway.context import Admitted, Context
from modelyard_gateway.records import awaited_stage, progress_of, record_of

router = APIRouter(prefix="/models")
Position = Annotated[int, Query(ge=0, lt=2**62)]


async def _records(context: Context, states: list[State]) -> list[Record]:
    broker, records = context.broker, []
    workers: list[Presence] | None = None
    aliases = await broker.aliases.targets()
    for state in states:
        endpoints = await broker.endpoints.get(state.submission_id) if state.wants("restore") else None
        progress = None
        if stage := awaited_stage(state, bool(endpoints and endpoints.urls)):
            workers = workers or list((await broker.workers.items()).values())
            progress = progress_of(stage, await broker.journal.progress(state.submission_id), workers)
        record = record_of(state, progress)
        record.aliases = [name for name, target in aliases.items() if target == state.submission_id] or None
        if scorer := scorer_named_by(state):
            record.scorer = aliases.get(scorer, scorer)
        if steering := await broker.steering.get(state.submission_id):
            record.replicas, record.pinned = steering.replicas or record.replicas, steering.pinned
        if state.wants("restore") and (condition := await broker.conditions.get(state.submission_id)):
            record.ready_replicas, record.alert = condition.ready, condition.alert
        records.append(record)
    return records


@router.get("/")
async def list_submissions(
    context: Admitted,
    request: Request,
    response: Response,
    status: Status | None = None,
    error_code: str | None = None,
    model_repo: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    replayed: bool | None = None,
    before: Annotated[int | None, Query(ge=0, lt=2**62)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    records: bool = False,
) -> dict[str, Status] | dict[str, Record]:
    since, until = (moment and moment.replace(tzinfo=moment.tzinfo or UTC) for moment in (since, until))
    await context.projection.catch_up()
    selection = Selection(status, error_code, model_repo, since, until, replayed, before)
    states = context.projection.select(selection, limit + 1)
    if len(states) > limit:
        del states[limit:]
        last = next(stored.sequence for stored in states[-1].history if stored.name == "submitted")
        response.headers["Link"] = f'<{request.url.include_query_params(before=last)}>; rel="next"'
    if records:
        return {record.submission_id: record for record in await _records(context, states)}
    return {state.submission_id: state.status for state in states}


@router.get("/{submission_id}")
async def read_record(context: Admitted, submission_id: str, logs_after: Position = 0) -> Record:
    [record] = await _records(context, [await context.state(submission_id)])
    record.logs = await context.broker.journal.lines(record.submission_id, logs_after)
    return record


@router.get("/{submission_id}/flagged")
async def read_flagged(context: Admitted, submission_id: str) -> list[FlaggedReply]:
    scored = (await context.state(submission_id)).get(Scored)
    return scored.flagged if scored else []


@router.get("/{submission_id}/events")
async def read_events(context: Admitted, submission_id: str) -> list[dict[str, Any]]:
    """An event that cannot be read has a null body: a refused `submitted` may hold a token."""
    state = await context.state(submission_id)
    return [
        {
            "event": stored.name,
            "timestamp": stored.timestamp,
            "body": event.model_dump(mode="json") if (event := state.events.get(stored.name)) else None,
        }
        for stored in state.history
    ]
