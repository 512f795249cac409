"""The buckets that the deployer uses."""

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.aliases import Aliases
from modelyard.workers.service import Service


class Buckets:
    def __init__(self, service: Service) -> None:
        broker = service.broker
        self.hardware = broker.bucket(catalog.HARDWARE)
        self.ledger = broker.bucket(catalog.LEDGER)
        self.endpoints = broker.bucket(catalog.ENDPOINTS)
        self.conditions = broker.bucket(catalog.CONDITIONS)
        # It only reads the others.
        self.aliases = Aliases(broker.bucket(catalog.ALIASES), broker.events)
        self.claims = service.claims
        self.overrides = broker.bucket(catalog.OVERRIDES)
