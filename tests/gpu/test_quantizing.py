"""An artifact's address does not say where it was made, so a GPU has to give the bytes of the CPU."""

import pytest
import torch

from modelyard_uploader.calibration.task import CalibrationTask, quantized_file
from modelyard_uploader.planning.calibration import TUNINGS
from modelyard_uploader.planning.layout import lay_out
from modelyard_uploader.planning.schemes import variants
from modelyard_uploader.subprocesses import tasks
from tests.gpu.building import build, examine
from tests.support.models import TINY, tiny_llama
from tests.uploader.test_schemes import assert_same_bytes, roughen

CASES = [("fp8", dtype) for dtype in ("bfloat16", "float16", "float32")]
CASES += [(name, "bfloat16") for name in ("fp8_block", "w8a8", "w4a16")]


@pytest.mark.parametrize(("name", "dtype"), CASES)
async def test_each_scheme_gives_the_bytes_of_the_cpu(children, device, tmp_path, name, dtype):
    source = tiny_llama(tmp_path / "source", dtype=dtype, hidden_size=256, intermediate_size=1024)
    findings, scheme = await examine(children, roughen(source) if name == "fp8" else source), variants(name)[0]
    assert await build(children, findings, tmp_path / "cpu", scheme) == {"cpu"}
    used = await build(children, findings, tmp_path / "gpu", scheme, (device.id,) if device.is_gpu else ())
    assert used == {"cuda" if device.is_gpu else "cpu"}, "The uploader leaves a GPU alone if 2 GiB of it are in use"
    assert_same_bytes(tmp_path / "gpu", tmp_path / "cpu")


async def test_gptq_calibrates_every_matrix_on_the_device(children, device, tmp_path):
    findings, folder = await examine(children, tiny_llama(tmp_path / "source")), tmp_path / "staged"
    await build(children, findings, folder, None)
    scheme = variants("w4a16_gptq")[0]
    shards = lay_out(findings.contents.shards, scheme)
    rows = torch.randint(3, TINY["vocab_size"], (8, 128), generator=torch.Generator().manual_seed(0)).tolist()
    task = CalibrationTask(folder, shards, scheme, TUNINGS[scheme.name], rows, 0, device.id, 1)
    outcome = await children.run(tasks.calibrate, task)
    assert (outcome.device, outcome.rounded) == ("cuda" if device.is_gpu else "cpu", 0)
    assert all(quantized_file(folder, shard).exists() for shard in shards)
