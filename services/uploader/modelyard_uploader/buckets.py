"""The buckets that the uploader uses."""

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.artifacts import ArtifactRegistry
from modelyard.broker.buckets.datasets import Datasets
from modelyard.workers.service import Service


class Buckets:
    def __init__(self, service: Service) -> None:
        broker = service.broker
        self.artifacts = ArtifactRegistry(broker.bucket(catalog.ARTIFACTS))
        self.tokens = broker.bucket(catalog.TOKENS)
        self.ledger = broker.bucket(catalog.LEDGER)
        # It only reads the others.
        self.claims = service.claims
        self.credentials = broker.bucket(catalog.CREDENTIALS)
        self.datasets = Datasets(broker.bucket(catalog.DATASETS))
        self.hardware = broker.bucket(catalog.HARDWARE)
        self.workers = broker.bucket(catalog.WORKERS)
