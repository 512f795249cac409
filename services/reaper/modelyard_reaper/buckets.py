"""The buckets that the reaper uses. It owns `storage`, and removes what ended submissions leave in the others."""

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.aliases import Aliases
from modelyard.broker.buckets.artifacts import ArtifactRegistry
from modelyard.broker.buckets.datasets import Datasets
from modelyard.broker.buckets.distributed_locks import DistributedLocks
from modelyard.broker.buckets.engines import EngineRegistry
from modelyard.broker.buckets.evaluations import Evaluations
from modelyard.broker.buckets.measurements import Measurements
from modelyard.workers.service import Service


class Buckets:
    def __init__(self, service: Service) -> None:
        broker = service.broker
        self.storage = broker.bucket(catalog.STORAGE)
        self.aliases = Aliases(broker.bucket(catalog.ALIASES), broker.events)
        self.artifacts = ArtifactRegistry(broker.bucket(catalog.ARTIFACTS))
        self.claims = service.claims
        self.conditions = broker.bucket(catalog.CONDITIONS)
        self.datasets = Datasets(broker.bucket(catalog.DATASETS))
        self.endpoints = broker.bucket(catalog.ENDPOINTS)
        self.engines = EngineRegistry(broker.bucket(catalog.ENGINES))
        self.evaluations = Evaluations(broker.bucket(catalog.EVALUATIONS), broker.events)
        self.last_use = broker.bucket(catalog.LAST_USE)
        self.measurements = Measurements(broker.bucket(catalog.FIDELITY), broker.events)
        self.ledger = broker.bucket(catalog.LEDGER)
        self.locks = DistributedLocks(broker.bucket(catalog.LOCKS), service.settings.lease)
        self.overrides = broker.bucket(catalog.OVERRIDES)
        self.tokens = broker.bucket(catalog.TOKENS)
