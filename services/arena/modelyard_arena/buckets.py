"""The buckets that the arena uses."""

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.aliases import Aliases
from modelyard.broker.buckets.distributed_locks import DistributedLocks
from modelyard.broker.buckets.ratings import Ratings
from modelyard.workers.service import Service


class Buckets:
    def __init__(self, service: Service) -> None:
        broker = service.broker
        self.ratings = Ratings(broker.bucket(catalog.RATINGS))
        self.locks = DistributedLocks(broker.bucket(catalog.LOCKS), service.settings.lease)
        # It only reads the others.
        self.aliases = Aliases(broker.bucket(catalog.ALIASES), broker.events)
        self.endpoints = broker.bucket(catalog.ENDPOINTS)
