"""Writes the weights of an adapter that is stored alone. Runs in a child process."""

import torch

from modelyard.artifacts.manifest import StoredFile
from modelyard_uploader.building import readers
from modelyard_uploader.building.pieces import as_bytes, is_finite, not_finite
from modelyard_uploader.building.shard_task import AdapterTask, FinishedShard
from modelyard_uploader.building.writers import PartWriter, TensorWriter
from modelyard_uploader.findings import Step
from modelyard_uploader.inspection.pickles import DTYPES
from modelyard_uploader.sources.files import corrupt


def convert(task: AdapterTask, report: readers.Report) -> FinishedShard:
    source, file, copy = task.layout.source, task.layout.file, task.scratch / "adapter"
    readers.download(source, copy, report)
    tensors = readers.load(source, copy)
    parts = PartWriter(task.destination, file.size)
    writer = TensorWriter(file, parts)
    for factor in task.layout.factors:
        given = tensors.get(factor.source.name)
        # The plan was made from a Range request, which no hash covered.
        if given is None or (given.shape, given.dtype) != (factor.source.shape, DTYPES[factor.source.dtype]):
            raise corrupt(source)
        stored = torch.zeros(factor.stored.shape, dtype=DTYPES[factor.stored.dtype])
        stored[: given.shape[0], : given.shape[1]] = given.detach().float() * factor.multiplier
        if not is_finite(data := as_bytes(stored), factor.stored.dtype):
            raise not_finite(Step(factor.source, factor.source.name), source.name)
        writer.write(factor.stored.name, data.numpy().data)
    etags = parts.finish()
    stored_file = StoredFile(name=file.name, size=file.size, sha256=parts.sha256.hexdigest())
    return FinishedShard(file=stored_file, etags=etags, tied_digests=[], device="cpu")
