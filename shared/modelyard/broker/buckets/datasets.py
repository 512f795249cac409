"""The names of datasets. Each developer has names of their own, and several names may stand for the same content."""

from modelyard.broker.buckets.bucket import Bucket
from modelyard.domain.evaluations.dataset import Dataset, dataset_key, is_dataset_name


class Datasets:
    def __init__(self, bucket: Bucket[Dataset]) -> None:
        self._bucket = bucket

    async def find(self, developer_uid: str, name: str) -> Dataset | None:
        return await self._bucket.get(dataset_key(developer_uid, name)) if is_dataset_name(name) else None

    async def all(self) -> list[Dataset]:
        """By owner, and then by name."""
        return sorted((await self._bucket.items()).values(), key=lambda one: (one.developer_uid, one.name))

    async def of(self, developer_uid: str) -> list[Dataset]:
        return [one for one in await self.all() if one.developer_uid == developer_uid]

    async def put(self, dataset: Dataset) -> None:
        await self._bucket.put(dataset_key(dataset.developer_uid, dataset.name), dataset)

    async def remove(self, dataset: Dataset) -> None:
        await self._bucket.delete(dataset_key(dataset.developer_uid, dataset.name))
