"""One dataset's blocks in the store. What is stored is never made again."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import product

from cachetools import LRUCache
from prometheus_client import Counter

from modelyard.artifacts.evaluation_store import EXAMPLES, EvaluationStore, Item, Series
from modelyard.domain.evaluations.dataset import Dataset, Example
from modelyard.errors import SubmissionError
from modelyard_evaluator.buckets import Buckets

_CACHED_BLOCKS = 64
_ITEMS = Counter("modelyard_evaluation_items", "What evaluations have made, or found stored.", ["kind", "source"])
for _labels in product(("replies", "likelihoods", "scores", "verdicts", "logprobs"), ("made", "reused")):
    # A rate misses the first counts of a series that does not start at zero.
    _ITEMS.labels(*_labels)


class Blocks:
    def __init__(self, store: EvaluationStore, buckets: Buckets, dataset: Dataset) -> None:
        self._store = store
        self._buckets = buckets
        self._dataset = dataset
        self._examples: LRUCache[int, list[Example]] = LRUCache(_CACHED_BLOCKS)
        self._writes: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """If the dataset is removed meanwhile, what was written in here is removed at the end."""
        if not await self._is_named():
            raise self._missing()
        try:
            yield
        finally:
            await asyncio.gather(*self._writes, return_exceptions=True)
            if not await self._is_named():
                await self._remove()

    async def examples(self, block: int) -> list[Example]:
        found = self._examples.get(block) or await self.require(EXAMPLES, block)
        self._examples[block] = found
        return found

    async def read(self, series: Series[Item], block: int) -> list[Item] | None:
        """For a block that is made if it is missing."""
        if (items := await self._store.read(self._dataset, series, block)) is not None:
            _ITEMS.labels(series.path.partition("/")[0], "reused").inc(len(items))
        return items

    async def require(self, series: Series[Item], block: int) -> list[Item]:
        if (items := await self._store.read(self._dataset, series, block)) is None:
            raise self._missing()
        return items

    async def write(self, series: Series[Item], block: int, items: list[Item], *, is_counted: bool = True) -> None:
        # Its thread goes on after a cancellation, so `opened` has to be able to wait for it.
        writing = asyncio.create_task(self._store.write(self._dataset, series, block, items))
        self._writes.add(writing)
        writing.add_done_callback(self._writes.discard)
        await asyncio.shield(writing)
        if is_counted:
            _ITEMS.labels(series.path.partition("/")[0], "made").inc(len(items))

    async def _is_named(self) -> bool:
        dataset, datasets = self._dataset, self._buckets.datasets
        found = await datasets.find(dataset.developer_uid, dataset.name)
        if found and found.digest == dataset.digest:
            return True
        return any(one.digest == dataset.digest for one in await datasets.of(dataset.developer_uid))

    async def _remove(self) -> None:
        """Under the lock that the gateway holds while it adds a dataset, since the same one may be coming back."""
        lock = self._store.lock_name(self._store.owner_of(self._dataset.developer_uid))
        async with self._buckets.locks.kept(lock, uuid.uuid4().hex):
            if not await self._is_named():
                await self._store.remove(self._dataset)

    def _missing(self) -> SubmissionError:
        message = f"The dataset {self._dataset.name} was removed, or its examples are not in the store."
        return SubmissionError("dataset_missing", message, "Add it, and evaluate again.")
