"""The buckets that the gateway uses."""

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.aliases import Aliases
from modelyard.broker.buckets.datasets import Datasets
from modelyard.broker.buckets.distributed_locks import DistributedLocks
from modelyard.broker.buckets.evaluations import Evaluations
from modelyard.broker.buckets.keys import Keys
from modelyard.broker.buckets.measurements import Measurements
from modelyard.broker.buckets.ratings import Ratings
from modelyard.workers.service import Service


class Buckets:
    def __init__(self, service: Service) -> None:
        broker = service.broker
        self.aliases = Aliases(broker.bucket(catalog.ALIASES), broker.events)
        self.credentials = broker.bucket(catalog.CREDENTIALS)
        self.datasets = Datasets(broker.bucket(catalog.DATASETS))
        self.evaluations = Evaluations(broker.bucket(catalog.EVALUATIONS), broker.events)
        self.judges = broker.bucket(catalog.JUDGES)
        self.keys = Keys(broker.bucket(catalog.KEYS))
        self.last_use = broker.bucket(catalog.LAST_USE)
        self.locks = DistributedLocks(broker.bucket(catalog.LOCKS), service.settings.lease)
        self.measurements = Measurements(broker.bucket(catalog.FIDELITY), broker.events)
        self.open_battles = broker.bucket(catalog.OPEN_BATTLES)
        self.overrides = broker.bucket(catalog.OVERRIDES)
        self.sessions = broker.bucket(catalog.SESSIONS)
        self.tokens = broker.bucket(catalog.TOKENS)
        # It only reads the others.
        self.claims = service.claims
        self.conditions = broker.bucket(catalog.CONDITIONS)
        self.costs = broker.bucket(catalog.COSTS)
        self.engine_costs = broker.bucket(catalog.ENGINE_COSTS)
        self.engines = broker.bucket(catalog.ENGINES)
        self.endpoints = broker.bucket(catalog.ENDPOINTS)
        self.hardware = broker.bucket(catalog.HARDWARE)
        self.ledger = broker.bucket(catalog.LEDGER)
        self.ratings = Ratings(broker.bucket(catalog.RATINGS))
        self.storage = broker.bucket(catalog.STORAGE)
        self.workers = broker.bucket(catalog.WORKERS)
