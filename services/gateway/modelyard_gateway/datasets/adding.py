"""Adding a dataset. Its blocks are stored before its name, so a name never stands for half of a dataset."""

import asyncio
import os
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import IO, NamedTuple

from modelyard.domain.evaluations.dataset import MAX_DATASETS, Dataset
from modelyard.errors import ModelyardError
from modelyard.parsing.datasets.rows import HINT, unreadable
from modelyard.workers.store_check import check_store
from modelyard_gateway.context import Context
from modelyard_gateway.datasets import convert
from modelyard_gateway.datasets.convert import Outcome, Reading
from modelyard_gateway.datasets.removal import cancel_evaluations, remove_unnamed
from modelyard_gateway.http.errors import Refusal

# A thread that parses competes with the event loop for the interpreter, so only small files get one.
_MAX_IN_THREAD = 256 * 1024
_SHOWN = 10


class AddedDataset(Dataset, frozen=True):
    reading: Reading
    replaced: bool
    """The name stood for other content before."""
    cancelled: list[str]
    """The open evaluations of that content."""


class Upload(NamedTuple):
    name: str
    filename: str = ""
    skip_bad_rows: bool = False


async def add_dataset(
    context: Context, developer_uid: str, upload: Upload, source: IO[bytes], max_bytes: int | None
) -> AddedDataset:
    """The caller holds `owner_lock`."""
    datasets, store = context.buckets.datasets, context.evaluation_store
    with tempfile.TemporaryFile() as blocks:
        await _convert(context, source, blocks, upload.filename)
        blocks.seek(0)
        outcome = Outcome.model_validate_json(blocks.readline())
        _require_readable(outcome, upload.skip_bad_rows)
        figures = outcome.model_dump(include={"digest", "rows", "references", "size"})
        dataset = Dataset(name=upload.name, developer_uid=developer_uid, created=datetime.now(UTC), **figures)
        held = {one.name: one for one in await datasets.of(developer_uid)}
        earlier = held.pop(dataset.name, None)
        _require_quota(dataset, list(held.values()), earlier, max_bytes)
        # The gateway starts with a store that it can only read, and the bucket may not exist yet.
        await check_store(store.store, context.broker, write=True)
        await store.write_examples(dataset, blocks)
    is_replaced = earlier is not None and earlier.digest != dataset.digest
    if earlier and not is_replaced:
        dataset = earlier
    cancelled = await cancel_evaluations(context, earlier) if earlier and is_replaced else []
    await datasets.put(dataset)
    await remove_unnamed(context, store.owner_of(developer_uid))
    return AddedDataset(**dict(dataset), reading=outcome.reading, replaced=is_replaced, cancelled=cancelled)


async def _convert(context: Context, source: IO[bytes], target: IO[bytes], filename: str) -> None:
    size = source.seek(0, os.SEEK_END)
    source.seek(0)
    if size <= _MAX_IN_THREAD:
        return await asyncio.to_thread(convert.convert, source, target, filename)
    # A buffered file may not have moved the position that a child sees.
    os.lseek(source.fileno(), 0, os.SEEK_SET)
    name = f"file{PurePosixPath(filename).suffix}"
    async with context.dataset_reader:
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", convert.__name__, name, stdin=source, stdout=target
        )
        try:
            status = await child.wait()
        finally:
            if child.returncode is None:
                child.kill()
    if status != 0:
        message = f"The process that read the dataset ended with status {status}."
        hint = "The gateway may lack memory or room for temporary files. See its log, or add a smaller file."
        raise ModelyardError("internal_error", message, hint)
    return None


def _require_readable(outcome: Outcome, skip_bad_rows: bool) -> None:
    if problem := outcome.problem:
        raise Refusal(problem.code, problem.message, problem.hint)
    count = outcome.reading.bad_rows
    if count and not (skip_bad_rows and outcome.rows):
        lines = [f"  line {bad.line}: {bad.message}" for bad in outcome.reading.bad_lines[:_SHOWN]]
        lines += [f"  And {count - _SHOWN:,} more."] * (count > _SHOWN)
        head = f"The file has {count:,} bad row{'s' * (count > 1)}, so nothing was stored."
        skipping = "Correct the file, or have bad rows left out (`modelyard datasets add --skip-bad-rows`)."
        hint = f"{skipping} {HINT}" if outcome.rows else HINT
        raise Refusal("unreadable_dataset", "\n".join([head, *lines]), hint)
    if not outcome.rows:
        raise unreadable("it has no rows")


def _require_quota(dataset: Dataset, others: list[Dataset], earlier: Dataset | None, max_bytes: int | None) -> None:
    """Content is counted once, however many names it has."""
    hint = "Remove one on the Datasets page or with `modelyard datasets remove`"
    if earlier is None and len(others) >= MAX_DATASETS:
        raise Refusal("quota_exceeded", f"A developer may have {MAX_DATASETS:,} datasets.", f"{hint}.")
    sizes = {one.digest: one.size for one in others}
    is_new = dataset.digest not in sizes and not (earlier and earlier.digest == dataset.digest)
    if max_bytes is not None and is_new and (total := sum(sizes.values()) + dataset.size) > max_bytes:
        message = f"With this dataset you would have {total:,} bytes of datasets, and your quota is {max_bytes:,}."
        raise Refusal("quota_exceeded", message, f"{hint}, or ask an admin.")
