"""Uploads one shard of a calibrated model from the scratch folder. Runs in a child process."""

from pathlib import Path

from safetensors.torch import load_file

from modelyard.artifacts.manifest import StoredFile
from modelyard_uploader.building.pieces import as_bytes
from modelyard_uploader.building.shard_task import Destination, FinishedShard
from modelyard_uploader.building.writers import PartWriter, TensorWriter
from modelyard_uploader.calibration.task import quantized_file
from modelyard_uploader.planning.layout import ShardLayout


def store(
    folder: Path, layout: ShardLayout, destination: Destination, staged: FinishedShard, connections: int
) -> FinishedShard:
    """All but the matrices is copied from the unquantized shard, so loading the model cannot have changed it."""
    tensors = load_file(folder / layout.name) | load_file(quantized_file(folder, layout))
    parts = PartWriter(destination, layout.size, connections)
    writer = TensorWriter(layout, parts)
    for planned in layout.tensors:
        if planned.size:
            writer.write(planned.name, as_bytes(tensors[planned.name]).numpy().data)
    etags = parts.finish()
    file = StoredFile(name=layout.name, size=layout.size, sha256=parts.sha256.hexdigest())
    return staged.model_copy(update={"file": file, "etags": etags})
