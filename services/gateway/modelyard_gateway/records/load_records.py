"""Loading complete records: the state, plus the buckets, the progress reports and the ratings."""

import asyncio

from modelyard.domain.engines.cost import Cost
from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.overrides import wanted_replicas
from modelyard.domain.submissions.record import LogLine, Progress, Record
from modelyard.domain.submissions.scorers import scorer_named_by
from modelyard.domain.submissions.state import State
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.context import Context
from modelyard_gateway.records.build_record import awaited_stage, comparing, progress_of, record_of


async def records_of(caller: Caller, states: list[State]) -> list[Record]:
    """Without logs."""
    context, buckets = caller.context, caller.context.buckets
    aliases, standings = await asyncio.gather(buckets.aliases.targets(), buckets.ratings.standings())
    is_busy = any(awaited_stage(state, has_endpoint=False) for state in states)
    workers = list((await buckets.workers.items()).values()) if is_busy else []

    async def gather(state: State) -> Record:
        name, measured = state.submission_id, await buckets.measurements.get(state.submission_id)
        endpoints = await buckets.endpoints.get(name) if state.live else None
        progress = None
        if stage := awaited_stage(state, bool(endpoints and (endpoints.urls or endpoints.sleep == "asleep"))):
            progress = progress_of(stage, await context.broker.journal.progress(name), workers)
            if state.is_from_newer_release and not await context.broker.journal.progress(name):
                progress = Progress(worker_stage=stage, activity="queued", detail="It needs a newer release's workers.")
        if measured and measured.is_open and measured.is_automatic and state.live and not progress:
            progress = comparing(measured, workers)
        record = record_of(state, progress, standings.get(name))
        if measured:
            record.fidelity, record.fidelity_reason = measured.fidelity, measured.reason
        record.aliases = [alias for alias, target in aliases.items() if target == name] or None
        if scorer := scorer_named_by(state):
            record.scorer = aliases.get(scorer, scorer)
        if state.live and (submitted := state.get(Submitted)) and (overrides := await buckets.overrides.get(name)):
            record.replicas, record.pinned = wanted_replicas(submitted, overrides), overrides.pinned
            record.alert, record.evaluation_id = overrides.promotion_held, overrides.evaluation_id
        if state.has_engine and (condition := await buckets.conditions.get(name)):
            record.ready_replicas, record.alert = condition.ready, condition.alert or record.alert
        if endpoints:
            record.engine_id = endpoints.engine_id or name
            record.engine_state = "awake" if endpoints.urls else "asleep" if endpoints.sleep == "asleep" else "starting"
            if (engine := await buckets.engines.get(record.engine_id)) and engine.cold_start:
                record.cold_start = engine.cold_start
        elif state.has_engine:
            record.engine_state = "starting"
        if record.engine_id not in (None, name) and not await _may_see(caller, state, str(record.engine_id)):
            record.engine_id = None
        if state.get(Uploaded) and (cost := await buckets.costs.get(name) or (Cost() if record.engine_state else None)):
            total = cost.total()
            record.engine_seconds, record.gpu_seconds = round(total.engine_seconds, 3), round(total.gpu_seconds, 3)
        return record

    return list(await asyncio.gather(*map(gather, states)))


async def _may_see(caller: Caller, state: State, engine_id: str) -> bool:
    """A public model may be on an engine that is named after a private one of the same owner."""
    return caller.key.owns(state) or caller.key.sees(await caller.context.models.routing.state(engine_id))


async def record_with_logs(caller: Caller, state: State, logs_after: int = 0) -> Record:
    """Only its owner gets the logs."""
    [record] = await records_of(caller, [state])
    if caller.key.owns(state):
        record.logs = await logs_of(caller.context, state, logs_after)
    return record


async def logs_of(context: Context, state: State, after: int) -> list[LogLine]:
    submitted = state.get(Submitted)
    # Imported history never had a log.
    since = None if after or (submitted and submitted.imported) else state.submitted_at
    return await context.broker.journal.lines(state.submission_id, after, since)
