"""The buckets that the deployer uses."""

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.aliases import Aliases
from modelyard.broker.buckets.costs import Costs
from modelyard.broker.buckets.distributed_locks import DistributedLocks
from modelyard.broker.buckets.engines import EngineRegistry
from modelyard.broker.buckets.evaluations import Evaluations
from modelyard.broker.buckets.measurements import Measurements
from modelyard.workers.service import Service


class Buckets:
    def __init__(self, service: Service) -> None:
        broker = service.broker
        self.hardware = broker.bucket(catalog.HARDWARE)
        self.ledger = broker.bucket(catalog.LEDGER)
        self.engines = EngineRegistry(broker.bucket(catalog.ENGINES))
        self.costs = Costs(self.engines, broker.bucket(catalog.COSTS), broker.bucket(catalog.ENGINE_COSTS))
        self.endpoints = broker.bucket(catalog.ENDPOINTS)
        self.conditions = broker.bucket(catalog.CONDITIONS)
        self.locks = DistributedLocks(broker.bucket(catalog.LOCKS), service.settings.lease)
        # It only reads the others.
        self.aliases = Aliases(broker.bucket(catalog.ALIASES), broker.events)
        self.claims = service.claims
        self.evaluations = Evaluations(broker.bucket(catalog.EVALUATIONS), broker.events)
        self.last_use = broker.bucket(catalog.LAST_USE)
        self.measurements = Measurements(broker.bucket(catalog.FIDELITY), broker.events)
        self.overrides = broker.bucket(catalog.OVERRIDES)
        self.workers = broker.bucket(catalog.WORKERS)
