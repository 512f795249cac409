"""Datasets in S3, and under each of them all that was made from it. Removing a dataset therefore removes it all."""

import asyncio
import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from botocore.exceptions import ClientError
from pydantic import TypeAdapter

from modelyard.artifacts.s3 import error_code, store_errors
from modelyard.artifacts.store import DATASETS, Store
from modelyard.domain.evaluations.dataset import Dataset, Example
from modelyard.domain.evaluations.records import Likelihood, Logprobs, PairVerdict, StoredReply

Item = TypeVar("Item")
_WRITERS = 4


class Series(NamedTuple, Generic[Item]):
    """One item for each example of a dataset, in blocks."""

    path: str
    block: TypeAdapter[list[Item]]


EXAMPLES = Series("examples", TypeAdapter(list[Example]))
_REPLIES = TypeAdapter(list[StoredReply])
_LIKELIHOODS = TypeAdapter(list[Likelihood | None])
_LOGPROBS = TypeAdapter(list[Logprobs])
_SCORES = TypeAdapter(list[float | None])
_VERDICTS = TypeAdapter(list[PairVerdict | None])


def replies(model: str) -> Series[StoredReply]:
    """Models and judges are given by their addresses."""
    return Series(f"replies/{model}", _REPLIES)


def likelihoods(model: str) -> Series[Likelihood | None]:
    return Series(f"likelihoods/{model}", _LIKELIHOODS)


def logprobs(source: str, text: str) -> Series[Logprobs]:
    """What fidelity compares with. `text` is the address of the block's tokens."""
    return Series(f"logprobs/{source}/{text}", _LOGPROBS)


def scores(judge: str, model: str) -> Series[float | None]:
    return Series(f"scores/{judge}/{model}", _SCORES)


def verdicts(judge: str, baseline: str, model: str) -> Series[PairVerdict | None]:
    return Series(f"verdicts/{judge}/{baseline}/{model}", _VERDICTS)


def leads(judge: str | None, baseline: str, model: str) -> Series[float | None]:
    """Its blocks are summaries. The number of one is that of the examples up to its end."""
    return Series(f"leads/{judge or 'likelihood'}/{baseline}/{model}", _SCORES)


class EvaluationStore:
    def __init__(self, store: Store) -> None:
        self.store = store

    async def read(self, dataset: Dataset, series: Series[Item], block: int) -> list[Item] | None:
        body = await asyncio.to_thread(self._get, self._key(dataset, series, block))
        return None if body is None else series.block.validate_json(body)

    async def write(self, dataset: Dataset, series: Series[Item], block: int, items: list[Item]) -> None:
        await asyncio.to_thread(self._put, self._key(dataset, series, block), series.block.dump_json(items))

    async def write_examples(self, dataset: Dataset, blocks: Iterable[bytes]) -> None:
        """All of them, from the JSON of each block. Only a few blocks are in memory at a time."""
        await asyncio.to_thread(self._put_blocks, dataset, blocks)

    async def remove(self, dataset: Dataset) -> None:
        await self.remove_content(self.owner_of(dataset.developer_uid), dataset.digest)

    async def remove_content(self, owner: str, digest: str) -> None:
        await asyncio.to_thread(self._remove, self._folder(owner, digest))

    async def owners(self) -> set[str]:
        return await asyncio.to_thread(self.store.folders, self._folder())

    async def digests(self, owner: str) -> set[str]:
        """Those with any object in the store, whole or not."""
        return await asyncio.to_thread(self.store.folders, self._folder(owner))

    @staticmethod
    def owner_of(developer_uid: str) -> str:
        """Two owners of the same file share nothing, so that neither can learn of or remove the other's copy."""
        return hashlib.sha256(developer_uid.encode()).hexdigest()[:32]

    @staticmethod
    def lock_name(owner: str) -> str:
        """Whoever adds or removes an owner's content holds this lock."""
        return f"datasets/{owner}"

    def prefix(self, dataset: Dataset) -> str:
        return self._folder(self.owner_of(dataset.developer_uid), dataset.digest)

    def _folder(self, *parts: str) -> str:
        return "/".join((self.store.installation, DATASETS, *parts, ""))

    def _key(self, dataset: Dataset, series: Series[Item], block: int) -> str:
        return f"{self.prefix(dataset)}{series.path}/{block}.json"

    def _get(self, key: str) -> bytes | None:
        with store_errors(self.store.access):
            try:
                return self.store.client.get_object(Bucket=self.store.access.bucket, Key=key)["Body"].read()
            except ClientError as error:
                if error_code(error) in ("NoSuchKey", "NoSuchBucket"):
                    return None
                raise

    def _put(self, key: str, body: bytes) -> None:
        with store_errors(self.store.access):
            self.store.client.put_object(Bucket=self.store.access.bucket, Key=key, Body=body)

    def _put_blocks(self, dataset: Dataset, blocks: Iterable[bytes]) -> None:
        keyed = ((self._key(dataset, EXAMPLES, number), block) for number, block in enumerate(blocks))
        with ThreadPoolExecutor(_WRITERS) as pool:
            while batch := list(islice(keyed, 4 * _WRITERS)):
                list(pool.map(lambda pair: self._put(*pair), batch))

    def _remove(self, prefix: str) -> None:
        def delete(key: str) -> None:
            with store_errors(self.store.access):
                self.store.client.delete_object(Bucket=self.store.access.bucket, Key=key)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(delete, [key for key, _ in self.store.listed(prefix)]))
