"""Converts one shard from its source to the store, a few megabytes at a time. Runs in a child process.

Four steps overlap: one thread reads and hashes the source, a pool converts its pieces, the main thread puts the results
in order and hashes them, and another pool uploads the parts. Each step waits when it is a few pieces ahead of the next.
"""

import hashlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import torch

from modelyard.artifacts.manifest import StoredFile
from modelyard.errors import SubmissionError
from modelyard_uploader.building import pieces, quantize, readers, sha256, writers
from modelyard_uploader.building.pieces import Converted, Converter
from modelyard_uploader.building.sha256 import Sha256
from modelyard_uploader.building.shard_task import FinishedShard, Place, Progress, ShardTask
from modelyard_uploader.building.writers import FileWriter, PartWriter, TensorWriter

# Progress is not saved while more than this waits in memory for its turn in the file.
_MOST_EARLY = 32 * 2**20


def convert(task: ShardTask, report: readers.Report) -> FinishedShard:
    torch.set_num_threads(1)
    layout, to, plan = task.layout, task.destination, _plan_of(task)
    earlier = _usable(None if isinstance(to, Path) else to.progress, plan)
    adapter = readers.load(layout.shard.file, task.adapter) if task.adapter else {}
    converter = Converter(task, adapter, quantize.free_device(task.method.gpus))
    reader = _open(task, adapter, earlier, report)
    parts = FileWriter(to) if isinstance(to, Path) else PartWriter(to, layout.size, task.method.connections, earlier)
    writer = TensorWriter(layout, parts, earlier)
    tied = {
        step.name: Sha256(earlier.tied_hashes[step.name] if earlier else None)
        for step in layout.shard.steps
        if step.tied
    }

    done, saved_at, reported = (earlier.pieces, earlier.source.position, 0) if earlier else (0, 0, 0)
    for made, place in _converted(converter, reader, done):
        parts_before = parts.count
        for name, data in made.tied:
            tied[name].update(data)
        for name, data in made.outputs:
            writer.write(name, data)
        done += 1
        if place:
            report(place.position - reported)
            reported = place.position
        # Just after a part has left, little remains that has to be saved with the progress.
        is_due = place and place.position - saved_at >= task.method.save_every and parts.count > parts_before
        if place and is_due and isinstance(parts, PartWriter) and parts.can_save and _can_resume(task, writer):
            progress = Progress(
                plan=plan,
                pieces=done,
                source=place,
                tied_hashes={name: digest.state() for name, digest in tied.items()},
                early={name: bytes(data) for name, data in writer.early.items()},
            )
            parts.save(progress)
            saved_at = place.position
    if place := reader.place():
        report(place.position - reported)
    etags = parts.finish()
    return FinishedShard(
        file=StoredFile(name=layout.name, size=layout.size, sha256=parts.sha256.hexdigest()),
        etags=etags,
        tied_digests=[digest.hexdigest() for digest in tied.values()],
        device=str(converter.device),
    )


def _converted(converter: Converter, reader: readers.Reader, skipped: int) -> Iterator[tuple[Converted, Place | None]]:
    """Each piece in order, and where the source's reader stood after it. It ends once the source's hash has matched."""
    task, refused = converter.task, threading.Event()

    def start_each() -> Iterator[tuple[Future[Converted], Place | None]]:
        for piece in islice(pieces.pieces_of(task.layout.shard), skipped, None):
            if refused.is_set():
                break
            yield pool.submit(converter.convert, piece, piece.read(reader)), reader.place()
        reader.finish()

    with ThreadPoolExecutor(task.method.threads) as pool:
        started = readers.ahead(start_each(), task.method.threads)
        for future, place in started:
            try:
                made = future.result()
            except SubmissionError:
                # A damaged download looks like a weight that is not finite, and is not the submission's fault.
                refused.set()
                for _ in started:
                    pass
                raise
            yield made, place


def _open(
    task: ShardTask, adapter: dict[str, torch.Tensor], earlier: Progress | None, report: readers.Report
) -> readers.Reader:
    shard, connections = task.layout.shard, task.method.connections
    if task.is_adapter:
        return readers.LoadedReader(adapter)
    if shard.header_digest:
        return readers.StreamReader(shard.file, shard.header_digest, connections, earlier.source if earlier else None)
    copy = task.scratch / f"{task.layout.name}.source"
    try:
        readers.download(shard.file, copy, report, connections)
        return readers.LoadedReader(readers.load(shard.file, copy))
    finally:
        # A mapped file stays readable, and its space is freed with the last tensor.
        copy.unlink(missing_ok=True)


def _plan_of(task: ShardTask) -> str:
    """The artifact's address fixes the contents. This covers how they are cut, which a release may change."""
    layout = task.layout
    cuts = [(piece.uses[0].source, piece.offset) for piece in pieces.pieces_of(layout.shard)]
    described = repr((layout.shard.header_digest, cuts, writers.part_size(layout.size)))
    return hashlib.sha256(layout.header + described.encode()).hexdigest()


def _usable(progress: Progress | None, plan: str) -> Progress | None:
    if progress is None or progress.plan != plan:
        return None
    states = [progress.source.hash, progress.sent.hash, *progress.tied_hashes.values()]
    return progress if all(map(sha256.can_restore, states)) else None


def _can_resume(task: ShardTask, writer: TensorWriter) -> bool:
    is_hashed_by_git = (task.layout.shard.file.digest or "").startswith("git:")
    return sha256.has_state() and not is_hashed_by_git and sum(map(len, writer.early.values())) <= _MOST_EARLY
