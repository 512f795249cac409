import asyncio
import os
import subprocess
import sys

import pytest

from modelyard.artifacts.cache import files_of


@pytest.mark.slow
async def test_the_init_container_fills_and_cleans_its_volume_and_its_status_says_whose_fault(
    installation, minio, tmp_path
):
    store, volume = installation.store, tmp_path / "volume"
    old, new = await installation.upload("old"), await installation.upload("new")

    async def fetch(ref, **changes):
        command = [sys.executable, "-m", "modelyard.artifacts.fetch", store.installation, str(ref), volume]
        variables = os.environ | minio.variables | {"MODELYARD_S3_BUCKET": store.access.bucket} | changes
        done = await asyncio.to_thread(subprocess.run, command, env=variables, capture_output=True, text=True)
        return done.returncode, done.stderr.partition(":")[0]

    assert await fetch(old) == (0, "")
    store.delete(old)
    assert await fetch(new) == (0, "")
    assert list(volume.rglob("tokenizer.json")) == [volume / store.installation / files_of(new) / "tokenizer.json"]
    assert await fetch(old) == (1, "artifact_missing")
    assert await fetch(new, MODELYARD_S3_SECRET_KEY="wrong") == (78, "store_denied")
