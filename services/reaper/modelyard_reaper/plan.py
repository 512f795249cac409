"""Compares the inventory with the event log, and plans the sweep's tasks. Pure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from modelyard.artifacts.store import OpenUpload
from modelyard.broker.buckets.artifacts import ArtifactEntry
from modelyard.broker.rpc.sweep import Chore, ChoreKind
from modelyard.domain.engines.sizing import format_bytes
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.overrides import Overrides
from modelyard.domain.submissions.protection import Protections
from modelyard.domain.submissions.state import StageName, State

# A deleted artifact's row is kept this long, so that late writes of a stalled uploader are recognized and deleted.
_ROW_KEPT = 7 * 86400
# A token is stored just before its submission is published.
_TOKEN_GRACE = 3600
# A selftest that is killed cannot tear its model down. One that runs does so minutes after the model's last event.
_SELFTEST_KEPT = 2 * 3600


@dataclass(frozen=True)
class Inventory:
    now: float
    states: Mapping[str, State] = field(default_factory=dict)
    """The state of every unsettled submission, and of every submission that a field below names."""
    engines: frozenset[str] = frozenset()
    """Submissions with an engine or an endpoint."""
    reserved: frozenset[str] = frozenset()
    """Submissions that the deployer looks after: users of an engine, and those in the ledger."""
    stalled: frozenset[str] = frozenset()
    """Submissions whose due stage or promotion got its message, but has no worker."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    overrides: Mapping[str, Overrides] = field(default_factory=dict)
    kept: frozenset[ev.ArtifactRef] = frozenset()
    """The artifacts that a rollback would need."""
    operators_scorers: tuple[str, ...] = ()
    tokens: Mapping[str, float] = field(default_factory=dict)
    abandoned: frozenset[tuple[StageName, str]] = frozenset()
    """Claims that nobody holds."""
    evaluations: Mapping[str, bool] = field(default_factory=dict)
    """The open ones, and whether each has a message in the evaluator's queue."""
    measurements: Mapping[str, bool] = field(default_factory=dict)
    """The same for measurements of fidelity, by submission."""
    twins: frozenset[str] = frozenset()
    """Those that an open measurement needs."""
    entries: Mapping[str, ArtifactEntry] = field(default_factory=dict)
    stored: Mapping[ev.ArtifactRef, int] | None = None
    """None while the store does not answer."""
    uploads: tuple[OpenUpload, ...] = ()
    cached: tuple[ev.ArtifactRef, ...] = ()

    @property
    def protections(self) -> Protections:
        return Protections(self.overrides, self.aliases, self.states.values(), self.operators_scorers)


@dataclass(frozen=True)
class Task:
    kind: ChoreKind
    target: str | ev.ArtifactRef | OpenUpload
    reason: str
    unknown: bool = False
    stage: StageName | None = None

    def as_chore(self) -> Chore:
        target = self.target.key if isinstance(self.target, OpenUpload) else str(self.target)
        return Chore(kind=self.kind, target=target, reason=self.reason)


def plan_sweep(found: Inventory, grace: float, retention: float) -> list[Task]:
    return [
        *_for_submissions(found, grace),
        *_for_tokens(found),
        *_for_the_evaluator(found),
        *_for_claims(found),
        *_for_artifacts(found, retention),
    ]


def _for_submissions(found: Inventory, grace: float) -> Iterator[Task]:
    users = {user for entry in found.entries.values() for user in entry.users}
    for name, state in sorted(found.states.items()):
        has_remains = name in found.engines or name in found.reserved or name in users
        deactivated = state.stored(ev.Deactivated)
        if not state.exists:
            if has_remains:
                yield Task("clean_up", name, "the event log has no such submission", unknown=True)
        elif state.ended and has_remains and not (state.due == "reap" and state.get(ev.TeardownRequested)):
            yield Task("clean_up", name, f"it is {state.status}, but still holds resources")
        elif state.status == "inactive" and deactivated and not state.ended:
            if found.now >= deactivated.timestamp.timestamp() + grace:
                yield Task("request_teardown", name, "it was deactivated, and its grace period is over")
        elif _is_unused_scorer(state, found, grace):
            yield Task("request_teardown", name, "it came with a reward_repo, and nothing uses it any more")
        elif state.is_twin and not state.ended and name not in found.twins:
            yield Task("request_teardown", name, "it is a twin, and no measurement needs it any more")
        elif state.is_selftest and state.live and found.now > state.history[-1].timestamp.timestamp() + _SELFTEST_KEPT:
            yield Task("request_teardown", name, "a selftest has left it behind")
        elif successor := _replaced_by(state, found):
            yield Task("request_teardown", name, f"{successor} replaces it")
        elif state.has_engine and name not in found.reserved:
            yield Task("wake", name, "it is deployed but has no memory reserved", stage="restore")
        elif name in found.stalled and not (state.due == "deploy" and name in found.reserved):
            stage = state.due or "promote"
            yield Task("wake", name, f"no worker is running its {stage} stage", stage=stage)


def _is_unused_scorer(state: State, found: Inventory, grace: float) -> bool:
    submitted = state.get(ev.Submitted)
    if not (state.live and submitted and submitted.on_demand):
        return False
    # The submission that asked for this scorer may be newer than this inventory.
    is_new = found.now < state.history[0].timestamp.timestamp() + grace
    return not is_new and not found.protections.of(state)


def _replaced_by(state: State, found: Inventory) -> str | None:
    """The successor of a model whose `keep_previous` time is over."""
    overrides = found.overrides.get(state.submission_id, Overrides())
    is_over = state.live and overrides.kept_until is not None and found.now >= overrides.kept_until
    return overrides.replaced_by if is_over and not found.protections.of(state) else None


def _for_tokens(found: Inventory) -> Iterator[Task]:
    submissions = (state.get(ev.Submitted) for state in found.states.values() if not state.ended)
    needed = {submitted.request_id for submitted in submissions if submitted}
    for request_id, stored_at in found.tokens.items():
        if request_id not in needed and found.now > stored_at + _TOKEN_GRACE:
            yield Task("drop_token", request_id, "no live submission uses it")


def _for_the_evaluator(found: Inventory) -> Iterator[Task]:
    """A backup holds no queue, and whoever creates an evaluation may die before waking the evaluator."""
    for name in sorted(name for name, is_queued in found.evaluations.items() if not is_queued):
        yield Task("wake", name, "the evaluation is open, and no evaluator has been told", stage="evaluate")
    for name in sorted(name for name, is_queued in found.measurements.items() if not is_queued):
        yield Task("wake", name, "its fidelity is to be measured, and no evaluator has been told", stage="fidelity")


def _for_claims(found: Inventory) -> Iterator[Task]:
    """A worker that dies after publishing leaves its claim, and the redelivered message may find it still held."""
    open_rows = {"evaluate": found.evaluations, "fidelity": found.measurements}
    for stage, name in sorted(found.abandoned):
        if not (name in open_rows[stage] if stage in open_rows else found.states[name].wants(stage)):
            yield Task("drop_claim", name, f"its {stage} stage is over", stage=stage)


def _for_artifacts(found: Inventory, retention: float) -> Iterator[Task]:
    in_store = {*(found.stored or ()), *(upload.artifact for upload in found.uploads)}
    registered = {ev.ArtifactRef(address=name, generation=entry.generation) for name, entry in found.entries.items()}
    # After a restore the registry can be older than the event log. The event log wins.
    in_use = {
        ref for one in found.states.values() if not one.ended and (up := one.get(ev.Uploaded)) for ref in up.artifacts
    }
    for ref in sorted({*in_store, *registered, *found.cached} - in_use - found.kept, key=str):
        entry = found.entries.get(ref.address)
        if entry is None or ref.generation > entry.generation:
            if ref in in_store:
                size = format_bytes((found.stored or {}).get(ref, 0))
                yield Task("delete_artifact", ref, f"the event log has no record of it ({size})", unknown=True)
            elif found.stored is not None:
                yield Task("evict", ref, "it is no longer in the store")
        elif entry.condemns(ref.generation):
            if ref in in_store or ref in found.cached:
                yield Task("delete_artifact", ref, "its deletion was not finished")
            elif ref in registered and found.stored is not None and found.now > (entry.idle_since or 0) + _ROW_KEPT:
                yield Task("forget_artifact", ref, "it was deleted long ago")
        elif entry.is_expired(retention, found.now):
            reason = "its build was abandoned" if entry.state == "building" else "it is unused and past its retention"
            yield Task("delete_artifact", ref, reason)
    for upload in found.uploads:
        entry = found.entries.get(upload.artifact.address)
        if entry and entry.state == "ready" and entry.generation == upload.artifact.generation:
            yield Task("abort_upload", upload, "its artifact was finished without it")
