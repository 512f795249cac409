"""An engine under its full load stays within what the deployer reserves, or it would crash its neighbours."""

import asyncio
import subprocess

import psutil
import pytest

from modelyard.domain.engines.sizing import MIB, format_bytes, need_of
from modelyard.domain.submissions.events import Adapter
from modelyard.domain.submissions.model_size import ModelSize
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.engine_client import EngineClient
from tests.engine.running import NAME, Engine, engine_spec
from tests.gpu.building import examine
from tests.support.adapters import save_adapter
from tests.support.models import tiny_llama
from tests.support.samples import REF

# 80 million parameters, and a real model's number of tokens, which sets the size of the logits.
WIDTH, LAYERS, RANK = 512, 4, 32
SIZES = {"vocab_size": 65_536, "hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": LAYERS}
PARAMS = GenerationParams(stopping_words=[])
CHATS, TIMEOUT = 8, 200


def gpu_memory(device):
    """Of the whole GPU, because in a container nvidia-smi cannot tell which process uses it."""
    query = ["nvidia-smi", f"--id={device.id}", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    used = subprocess.check_output(query, text=True).strip()
    return int(used) * MIB if used.isdigit() else pytest.skip("This GPU shares main memory")


async def peak_during(work, measure):
    task, peak = asyncio.ensure_future(work), 0
    while not task.done():
        await asyncio.wait([task], timeout=0.1)
        peak = max(peak, await asyncio.to_thread(measure))
    task.result()
    return peak


async def test_full_chats_on_the_base_and_on_an_adapter_fit_the_reservation(
    children, hardware, device, session, tmp_path, capsys
):
    base = tiny_llama(tmp_path / "base", **SIZES)
    lora = save_adapter(base, tmp_path / "lora", r=RANK)
    size = ModelSize.model_validate((await examine(children, base)).description, from_attributes=True)
    # The inputs and outputs of four matrices of attention and three of the MLP.
    per_rank = LAYERS * (4 * 2 * WIDTH + 3 * 4 * WIDTH)
    adapter = Adapter(artifact=REF, uri="", rank=RANK, parameters=RANK * per_rank, parameters_per_rank=per_rank)
    need = need_of(size, PARAMS, hardware, adapter)
    sizes = {"memory": need.memory, "kv_cache": need.kv_cache, "context_length": PARAMS.context_length}
    before = gpu_memory(device) if device.is_gpu else 0
    with Engine(engine_spec(replicas=[[device]], adapter_rank=RANK, **sizes), base, tmp_path / "engine.log") as engine:
        client, process = EngineClient(session, engine.ready().url, NAME), psutil.Process(engine.process.pid)
        await client.load_adapter("lora", str(lora), timeout=TIMEOUT)
        chats = [
            client.serving(("lora", NAME)[chat % 2]).complete(
                range(3 + chat, 3 + chat + PARAMS.max_input_tokens), PARAMS, timeout=TIMEOUT, ignore_eos=True
            )
            for chat in range(CHATS)
        ]
        used = await peak_during(
            asyncio.gather(*chats), lambda: gpu_memory(device) - before if device.is_gpu else process.memory_info().rss
        )
    with capsys.disabled():
        print(f"\n{device.name}, driver {device.driver}: {format_bytes(used)} used of {format_bytes(need.memory)}")
    assert size.weight_bytes < used <= need.memory
