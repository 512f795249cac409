"""Builds an artifact in a folder with the uploader's own child processes, and so needs neither NATS nor S3."""

import tempfile
from pathlib import Path

from modelyard_uploader.building.shard_task import Method, ShardTask
from modelyard_uploader.planning import layout
from modelyard_uploader.sources.checkpoint import Checkpoint
from modelyard_uploader.sources.folder import Folder
from modelyard_uploader.subprocesses import tasks


async def examine(children, source):
    files = Folder.open(str(source), None).listing().files
    weights = [files.pop(name) for name in sorted(files) if name.endswith(".safetensors")]
    with tempfile.TemporaryDirectory() as scratch:
        return await children.run(tasks.examine, Checkpoint(source.name, None, files, weights, {}), Path(scratch))


async def build(children, findings, folder, scheme, gpus=()):
    """Returns the kinds of device that made the shards."""
    folder.mkdir()
    shards, method = layout.lay_out(findings.contents.shards, scheme), Method(fast_fp8=True, gpus=gpus, threads=1)
    async with children.child() as child:
        work = (ShardTask(shard, scheme, method, folder / shard.name, folder.parent, None, False) for shard in shards)
        finished = [await child.call(tasks.convert_shard, task) for task in work]
    for name, body in layout.documents(*findings, shards, scheme, untie=False).items():
        (folder / name).write_bytes(body)
    return {shard.device.partition(":")[0] for shard in finished}
