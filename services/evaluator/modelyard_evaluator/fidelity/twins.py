"""Submits, awaits and tears down twins. A twin serves a model's source: unquantized, and with any adapter merged."""

import itertools
import time
import uuid

from modelyard.broker.buckets.measurements import Measurements
from modelyard.broker.connection import Broker
from modelyard.domain.evaluations.addresses import address_of
from modelyard.domain.evaluations.fidelity import Measurement
from modelyard.domain.submissions.events import Failed, Submitted, TeardownRequested, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import SubmissionError
from modelyard.workers.logs import log_of
from modelyard.workers.stage import NotYet
from modelyard_evaluator.progress import Progress

LOOK_AGAIN = 0.5
_EVALUATOR = "evaluator"
_TOO_BIG = ("model_too_big", "out_of_memory")
# What says which files are read, and with whose rights. The rest may be the very fault that is looked for.
_INHERITED = {"model_repo", "revision", "base_repo", "base_revision", "developer_uid", "max_parameters"}


def source_of(state: State) -> str:
    """An older release recorded no hash of the files. Commits name them too, and otherwise the artifacts do."""
    submitted, uploaded = state.require(Submitted), state.require(Uploaded)
    if uploaded.source:
        return uploaded.source
    if uploaded.has_commits:
        return address_of(submitted.model_repo, uploaded.commit, uploaded.base_repo, uploaded.base_commit)
    return address_of([ref.address for ref in uploaded.artifacts])


def twin_of(state: State, params: GenerationParams) -> Submitted:
    """With an engine of its own, or an unquantized model would be compared with itself."""
    submitted, uploaded = state.require(Submitted), state.require(Uploaded)
    commits = {"revision": uploaded.commit, "base_revision": uploaded.base_commit}
    inherited = submitted.model_dump(include=_INHERITED)
    inherited.update((name, commit) for name, commit in commits.items() if commit)
    return Submitted(
        **inherited,
        quantization_mode="none",
        adapter_mode="merge" if uploaded.served_as else submitted.adapter_mode,
        formatter="plain",
        generation_params=params,
        private=True,
        dedicated=True,
        twin_of=state.submission_id,
        request_id=uuid.uuid4().hex,
    )


class Twins:
    def __init__(self, broker: Broker, measurements: Measurements, patience: float) -> None:
        self._events = broker.events
        self._journal = broker.journal
        self._measurements = measurements
        self._patience = patience

    async def request(self, measurement: Measurement, state: State, params: GenerationParams) -> None:
        """Measurements of one source share a twin. It is named before it is submitted, or the reaper would take it."""
        wanted = twin_of(state, params)
        stem = address_of(source_of(state), wanted.developer_uid, params)[:12]
        for version in itertools.count(1):
            found = await self._events.state(name := f"twin-{stem}_v{version}")
            if found.history and not (found.live and found.is_twin):
                continue
            await self._measurements.update(measurement, twin=name, lacks_room_since=None)
            if not found.history:
                await self._events.append(name, wanted)
            log_of(state.submission_id).info(f"Its source is served by the twin {name}, to measure its fidelity")
            return

    async def when_checked(self, measurement: Measurement, progress: Progress) -> State | None:
        """The measurement's twin, or None if it has to request one. Raises NotYet while that is on its way."""
        twin = await self._events.state(measurement.twin) if measurement.twin else None
        if twin is None or not twin.exists:
            return None
        if not twin.live:
            _require_replaceable(twin, measurement)
            return None
        if twin.takes_requests:
            return twin
        said = await self._journal.progress(twin.submission_id)
        doing = f", which is {said.activity}" if said else ""
        cause = f" {said.detail}" if said and said.activity == "waiting" else ""
        progress.doing = f"Waiting for its twin {twin.submission_id}{doing}.{cause}"
        since = None
        if await self._lacks_room(twin.submission_id) and not await self._is_any_twin_placed():
            since = measurement.lacks_room_since or time.time()
            if said and time.time() - since > self._patience:
                raise _does_not_fit(f"It has found no room in {self._patience:g} s. {said.detail}")
        await progress.save(lacks_room_since=since)
        raise NotYet(LOOK_AGAIN)

    async def release(self, name: str) -> None:
        """Tears it down unless a measurement needs it. One that asks for it just now gets another."""
        state = await self._events.state(name)
        if state.is_twin and all(one.twin != name for one in await self._measurements.queued()):
            await self._events.append(name, TeardownRequested(by=_EVALUATOR, reason="no measurement needs it any more"))

    async def _lacks_room(self, name: str) -> bool:
        said = await self._journal.progress(name)
        return bool(said and (said.worker_stage, said.activity) == ("deploy", "waiting"))

    async def _is_any_twin_placed(self) -> bool:
        """Twins take turns, so one that has memory will soon make room for the next."""
        for name in {one.twin for one in await self._measurements.queued() if one.twin}:
            twin = await self._events.state(name)
            if twin.live and twin.get(Uploaded) and not await self._lacks_room(name):
                return True
        return False


def _require_replaceable(twin: State, measurement: Measurement) -> None:
    """A twin that was submitted for another model may have failed for a reason of that model's, such as its folder."""
    name, failed, teardown = twin.submission_id, twin.get(Failed), twin.get(TeardownRequested)
    if failed is None and not (teardown and teardown.by in (_EVALUATOR, "reaper")):
        raise SubmissionError("twin_failed", f"Its twin {name} was ended before it had been read.", "Measure again.")
    if failed and twin.require(Submitted).twin_of == measurement.submission_id:
        if failed.code in _TOO_BIG:
            raise _does_not_fit(failed.message)
        if failed.code in ("source_changed", "source_quantized"):
            raise SubmissionError(failed.code, failed.message, failed.hint)
        message = f"Its twin {name} failed at {failed.stage} ({failed.code}). {failed.message}"
        raise SubmissionError("twin_failed", message, f"See `modelyard logs {name}`. {failed.hint}".strip())


def _does_not_fit(cause: str) -> SubmissionError:
    message = f"The unquantized twin that it would be compared with does not fit. {cause}"
    return SubmissionError("twin_does_not_fit", message, "Free some memory or add hardware, and measure again.")
