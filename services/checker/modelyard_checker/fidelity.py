"""Asks the evaluator for the fidelity of a submission that needs it. The evaluator begins when the score is in."""

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.measurements import Measurements
from modelyard.broker.connection import Broker
from modelyard.domain.evaluations.dataset import BUNDLED
from modelyard.domain.submissions.events import ADMIN, Submitted, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.settings import Settings


class FidelityRequests:
    def __init__(self, broker: Broker, settings: Settings) -> None:
        self._measurements = Measurements(broker.bucket(catalog.FIDELITY), broker.events)
        self._max_kl = settings.max_kl

    async def start(self, state: State) -> None:
        name, submitted = state.submission_id, state.require(Submitted)
        if submitted.rollback and submitted.artifact_of:
            await self._measurements.copy(submitted.artifact_of, name)
        elif self._max_kl and submitted.alias and state.require(Uploaded).kind == "chat":
            await self._measurements.start(name, ADMIN, BUNDLED, is_automatic=True)
            await self._measurements.note_limit(name, self._max_kl)
        elif submitted.fidelity:
            await self._measurements.start(name, submitted.developer_uid, BUNDLED, is_automatic=True)
