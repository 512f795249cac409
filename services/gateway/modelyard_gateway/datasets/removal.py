"""Removing a dataset: its open evaluations end, then its name goes, and then all content that has no name.

The last step needs no record of what was begun. So it also finishes an addition or a removal that a crash cut short,
and takes away what an evaluator wrote just before it noticed that it was cancelled.
"""

import uuid
from contextlib import AbstractAsyncContextManager

import structlog

from modelyard.domain.evaluations.dataset import Dataset
from modelyard.domain.problem import Problem
from modelyard.errors import OperatorError
from modelyard_gateway.context import Context


def owner_lock(context: Context, owner: str) -> AbstractAsyncContextManager[None]:
    """Held while an owner's datasets change, so that content which is about to get its name is not removed."""
    return context.buckets.locks.kept(context.evaluation_store.lock_name(owner), uuid.uuid4().hex)


async def remove_dataset(context: Context, developer_uid: str, name: str) -> list[str] | None:
    """The evaluations that were cancelled, or None if there is no such dataset."""
    owner, cancelled = context.evaluation_store.owner_of(developer_uid), None
    async with owner_lock(context, owner):
        if dataset := await context.buckets.datasets.find(developer_uid, name):
            cancelled = await cancel_evaluations(context, dataset)
            await context.buckets.datasets.remove(dataset)
        await remove_unnamed(context, owner)
    return cancelled


async def cancel_evaluations(context: Context, dataset: Dataset) -> list[str]:
    """Those of this content, unless the owner has another name for it."""
    owned = await context.buckets.datasets.of(dataset.developer_uid)
    if any(one.digest == dataset.digest and one.name != dataset.name for one in owned):
        return []
    message = f"The dataset {dataset.name} was removed or replaced."
    why = Problem(code="dataset_missing", message=message, hint="Add it, and evaluate again.")
    content, cancelled = (dataset.developer_uid, dataset.digest), []
    for evaluation in await context.buckets.evaluations.all():
        if evaluation.is_open and (evaluation.dataset.developer_uid, evaluation.dataset.digest) == content:
            await context.buckets.evaluations.end(evaluation.evaluation_id, "cancelled", why)
            cancelled.append(evaluation.evaluation_id)
    return cancelled


async def remove_unnamed(context: Context, owner: str) -> None:
    """The caller holds `owner_lock`."""
    for digest in await _unnamed(context, owner, await context.buckets.datasets.all()):
        await context.evaluation_store.remove_content(owner, digest)


async def sweep(context: Context) -> None:
    """A store that refuses is only logged: the gateway must go on serving chats."""
    datasets = await context.buckets.datasets.all()
    try:
        for owner in await context.evaluation_store.owners():
            if await _unnamed(context, owner, datasets):
                async with owner_lock(context, owner):
                    await remove_unnamed(context, owner)
    except OperatorError as error:
        structlog.get_logger().warning(f"Cannot remove what is left of removed datasets. {error.message}")


async def _unnamed(context: Context, owner: str, datasets: list[Dataset]) -> set[str]:
    store = context.evaluation_store
    return await store.digests(owner) - {one.digest for one in datasets if store.owner_of(one.developer_uid) == owner}
