"""The buckets that the evaluator uses. It owns `evaluations` and `measurements`."""

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.datasets import Datasets
from modelyard.broker.buckets.distributed_locks import DistributedLocks
from modelyard.broker.buckets.engines import EngineRegistry
from modelyard.broker.buckets.evaluations import Evaluations
from modelyard.broker.buckets.measurements import Measurements
from modelyard.workers.service import Service


class Buckets:
    def __init__(self, service: Service) -> None:
        broker = service.broker
        self.evaluations = Evaluations(broker.bucket(catalog.EVALUATIONS), broker.events)
        self.datasets = Datasets(broker.bucket(catalog.DATASETS))
        self.engines = EngineRegistry(broker.bucket(catalog.ENGINES))
        self.last_use = broker.bucket(catalog.LAST_USE)
        self.measurements = Measurements(broker.bucket(catalog.FIDELITY), broker.events)
        self.locks = DistributedLocks(broker.bucket(catalog.LOCKS), service.settings.lease)
