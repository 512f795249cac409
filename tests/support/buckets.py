"""The buckets of all services, for a test to look into or to prepare."""

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.aliases import Aliases
from modelyard.broker.buckets.artifacts import ArtifactRegistry
from modelyard.broker.buckets.claims import Claims
from modelyard.broker.buckets.distributed_locks import DistributedLocks
from modelyard.broker.buckets.measurements import Measurements
from modelyard.broker.buckets.ratings import Ratings


class Buckets:
    def __init__(self, broker, lease=60):
        self.aliases = Aliases(broker.bucket(catalog.ALIASES), broker.events)
        self.artifacts = ArtifactRegistry(broker.bucket(catalog.ARTIFACTS))
        self.claims = Claims(broker.bucket(catalog.CLAIMS), lease)
        self.conditions = broker.bucket(catalog.CONDITIONS)
        self.credentials = broker.bucket(catalog.CREDENTIALS)
        self.endpoints = broker.bucket(catalog.ENDPOINTS)
        self.costs = broker.bucket(catalog.COSTS)
        self.engine_costs = broker.bucket(catalog.ENGINE_COSTS)
        self.engines = broker.bucket(catalog.ENGINES)
        self.judges = broker.bucket(catalog.JUDGES)
        self.last_use = broker.bucket(catalog.LAST_USE)
        self.hardware = broker.bucket(catalog.HARDWARE)
        self.installation = broker.bucket(catalog.INSTALLATION)
        self.ledger = broker.bucket(catalog.LEDGER)
        self.locks = DistributedLocks(broker.bucket(catalog.LOCKS), lease)
        self.measurements = Measurements(broker.bucket(catalog.FIDELITY), broker.events)
        self.open_battles = broker.bucket(catalog.OPEN_BATTLES)
        self.overrides = broker.bucket(catalog.OVERRIDES)
        self.ratings = Ratings(broker.bucket(catalog.RATINGS))
        self.storage = broker.bucket(catalog.STORAGE)
        self.tokens = broker.bucket(catalog.TOKENS)
        self.workers = broker.bucket(catalog.WORKERS)
