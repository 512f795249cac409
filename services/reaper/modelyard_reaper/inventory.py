"""Lists everything that exists, for the sweep: engines, reservations, artifacts, tokens and claims."""

import asyncio
import time

from nats.js.errors import NotFoundError

from modelyard.artifacts.store import OpenUpload
from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.connection import Broker
from modelyard.broker.projection.database import Projection
from modelyard.broker.streams import topology
from modelyard.domain.engines.ledger import Ledger
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.domain.submissions.state import State
from modelyard.errors import ModelyardError, with_hint
from modelyard.runtimes.runtime import Runtime
from modelyard.system import clock
from modelyard_reaper.buckets import Buckets
from modelyard_reaper.plan import Inventory
from modelyard_reaper.removal import Removal


async def take_inventory(
    broker: Broker, buckets: Buckets, runtime: Runtime, removal: Removal, projection: Projection, problems: list[str]
) -> Inventory:
    # Read in the reverse order of creation (resources, registry, event log), so that nothing new looks unknown.
    cached = await runtime.cached()
    stored: dict[ArtifactRef, int] | None = None
    uploads: list[OpenUpload] = []
    try:
        store = await removal.store()
        uploads, stored = await asyncio.to_thread(store.open_uploads), await asyncio.to_thread(store.sizes)
    except ModelyardError as error:
        problems.append(with_hint(error.message, error.hint))
    routed = {*await buckets.endpoints.items(), *await buckets.conditions.items(), *await buckets.last_use.items()}
    running = set(await runtime.engines())
    in_ledger = {entry.engine_id for entry in (await buckets.ledger.get(SINGLE_ROW) or Ledger()).of_engines}
    rows = await buckets.engines.all()
    # An engine with a row belongs to its users. Any other is named by its submission.
    known, users = {row.engine_id for row in rows}, {name for row in rows for name in row.user_ids}
    engines, reserved = routed | (running - known), users | (in_ledger - known)
    tokens = {request_id: row.stored_at for request_id, row in (await buckets.tokens.items()).items()}
    entries = await buckets.artifacts.entries()
    abandoned = frozenset(job for job, claim in (await buckets.claims.all()).items() if not claim.is_held)
    await projection.catch_up()
    names = {*projection.unsettled(), *engines, *reserved, *(user for row in entries.values() for user in row.users)}
    names |= {name for stage, name in abandoned if stage != "evaluate"}
    states = {name: await broker.events.state(name) for name in names}
    delivered, queued = await _delivered(broker), await broker.events.woken("evaluate")
    evaluations = {
        one.evaluation_id: one.evaluation_id in queued for one in await buckets.evaluations.all() if one.is_open
    }
    # After the states, because a measurement names its twin before that is submitted.
    measurements = [one for one in await buckets.measurements.all() if one.is_open]
    measuring = await broker.events.woken("fidelity")
    return Inventory(
        now=time.time(),
        states=states,
        engines=frozenset(engines),
        reserved=frozenset(reserved),
        stalled=frozenset([name for name, state in states.items() if await _is_stalled(buckets, state, delivered)]),
        aliases=await buckets.aliases.targets(),
        overrides=await buckets.overrides.items(),
        kept=await removal.kept_for_rollback(),
        tokens=tokens,
        abandoned=abandoned,
        evaluations=evaluations,
        measurements={one.submission_id: one.submission_id in measuring for one in measurements},
        twins=frozenset(one.twin for one in measurements if one.twin),
        entries=entries,
        stored=stored,
        uploads=tuple(uploads),
        cached=tuple(cached),
    )


async def _delivered(broker: Broker) -> dict[str, int]:
    """The last event sequence that was delivered to each stage's consumer."""
    positions = {}
    for consumer in (consumer for consumer in topology.CONSUMERS if consumer.durable == consumer.stage):
        try:
            delivered = (await broker.js.consumer_info(consumer.stream, consumer.durable)).delivered
        except NotFoundError:
            continue
        positions[consumer.durable] = delivered.stream_seq if delivered else 0
    return positions


async def _is_stalled(buckets: Buckets, state: State, delivered: dict[str, int]) -> bool:
    """A submission that is still in its stage's queue is not stalled. Waking it would let it skip the queue."""
    stage = state.due or "promote"
    if not state.wants(stage):
        return False
    consumer = next(consumer for consumer in topology.CONSUMERS if consumer.durable == stage)
    trigger = next((stored for stored in state.history if stored.name == consumer.subject.split(".")[1]), None)
    if trigger is None or trigger.sequence > delivered.get(stage, 0):
        return False
    claim = await buckets.claims.get(stage, state.submission_id)
    if claim and claim.until >= clock.now():
        return False
    if stage == "promote" and (measured := await buckets.measurements.get(state.submission_id)) and measured.is_open:
        return False
    overrides = await buckets.overrides.get(state.submission_id) if stage == "promote" else None
    if overrides and overrides.evaluation_id:
        # A promotion that waits for its evaluation holds no claim between its looks.
        evaluation = await buckets.evaluations.get(overrides.evaluation_id)
        if evaluation and evaluation.is_open:
            return False
    return not (overrides and overrides.alias_settled)
