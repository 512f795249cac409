"""The size, the time and the fidelity of every quantization scheme, from a real uploader.

Fidelity is the exact KL divergence from the source, computed by transformers in float32 on the reference replies of the
`default` dataset. No calibration sees that text. Prompts are not counted, because their template is in both.
"""

import argparse
import asyncio
import json
import os
import tempfile
from pathlib import Path
from typing import get_args

import psutil
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

from benchmarks.upload.gauges import Peaks
from modelyard.artifacts.s3 import S3Access
from modelyard.artifacts.store import Store
from modelyard.broker.connection import connect
from modelyard.domain.submissions import events as ev
from modelyard.settings import Settings
from modelyard_gateway.datasets.lookup import BUNDLED_FILE
from modelyard_uploader.machine import cores
from modelyard_uploader.planning.schemes import SchemeName
from modelyard_uploader.subprocesses.fork_client import ForkServer
from tests.support.servers import minio_server, nats_server
from tests.support.waiting import eventually
from tests.uploader.driver import Driver

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
SCHEMES = ["none", *get_args(SchemeName)]
COLUMNS = "Scheme", "MB", "CPU seconds", "Memory, GB", "Estimate", "KL", "Of `w4a16`'s", "Same top token"


def held_out(source):
    """The tokens of each conversation, and how many at its end are the reply."""
    tokenizer, texts = AutoTokenizer.from_pretrained(source), []
    for messages in (json.loads(line)["messages"] for line in BUNDLED_FILE.read_bytes().splitlines()):
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        whole = tokenizer.apply_chat_template(messages, return_dict=False)
        texts.append((torch.tensor([whole]), len(whole) - len(prompt)))
    return texts


@torch.inference_mode()
def logprobs(folder, texts, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    return [model(ids[:, :-1], logits_to_keep=count).logits[0].log_softmax(-1) for ids, count in texts]


def fidelity(reference, folder, texts):
    """The standard error treats each conversation as one observation."""
    served = logprobs(folder, texts, quantization_config=CompressedTensorsConfig(dequantize=True))
    pairs = list(zip(reference, served, strict=True))
    sums = torch.tensor([(p.exp() * (p - q)).sum() for p, q in pairs])
    counts = torch.tensor([len(p) for p in reference])
    mean = sums.sum() / counts.sum()
    error = (sums - mean * counts).std() * len(sums) ** 0.5 / counts.sum()
    same = sum((p.argmax(-1) == q.argmax(-1)).sum() for p, q in pairs) / counts.sum()
    return mean.item(), error.item(), same.item()


def children_seconds(server):
    times = psutil.Process(server.pid).cpu_times()
    return times.children_user + times.children_system


async def row(driver, source, scheme, texts, reference, found):
    verdict = await driver.verdict(source, quantization_mode=scheme)
    if verdict.error:
        return [f"`{scheme}`", verdict.error.message]

    async def ended():
        state = await driver.broker.events.state(driver.last)
        return state.get(ev.Uploaded) or state.get(ev.Failed)

    before = children_seconds(driver.fork_server)
    with Peaks(driver.fork_server.pid, driver.settings.home) as peaks:
        await driver.submit(source, quantization_mode=scheme)
        uploaded = await eventually(ended, timeout=86400)
    assert isinstance(uploaded, ev.Uploaded), uploaded
    seconds, cost = children_seconds(driver.fork_server) - before, verdict.plan.calibration_cost
    estimate = f"{cost.seconds} s, {cost.memory_bytes / 1e9:.1f} GB" if cost else ""
    cells = [f"`{scheme}`", f"{uploaded.size.weight_bytes / 1e6:.0f}", f"{seconds:.0f}", f"{peaks.memory / 1e9:.1f}"]
    if scheme == "none":
        return cells
    found[scheme], error, same = await asyncio.to_thread(fidelity, reference, await driver.fetch(uploaded), texts)
    ratio = f"{found[scheme] / found['w4a16']:.2f}" if "w4a16" in found else ""
    return [*cells, estimate, f"{found[scheme]:.4f} ± {error:.4f}", ratio, f"{same:.1%}"]


async def compare(driver, repo, schemes):
    source = snapshot_download(repo, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    texts, found = held_out(source), {}
    reference = await asyncio.to_thread(logprobs, source, texts)
    print(f"\n{repo}, on {cores()} cores, with {sum(count for _, count in texts):,} tokens of replies\n")
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
    for scheme in schemes:
        print("|", " | ".join(await row(driver, source, scheme, texts, reference, found)), "|", flush=True)


async def main(models, schemes):
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as temporary:
        folder, server = Path(temporary), ForkServer()
        for name in ("nats", "minio"):
            (folder / name).mkdir()
        with nats_server(folder / "nats") as nats, minio_server(folder / "minio") as minio:
            own = {"home": folder / "home", "admin_reads_any_folder": True, "lease": 3600}
            settings = Settings(**own, **nats.settings, **minio.settings)
            async with connect(settings) as broker:
                store = Store(S3Access.of(settings), broker.installation)
                async with Driver(settings, broker, store, None, server, folder).running() as driver:
                    for repo in models:
                        await compare(driver, repo, schemes)
        server.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.schemes", description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    arguments = parser.parse_args()
    asyncio.run(main(arguments.models, arguments.schemes))
