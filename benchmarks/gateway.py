"""What the gateway adds to a chat of 2,048 tokens, beside calling an engine that answers at once.

python -m benchmarks.gateway
"""

import asyncio
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp
import psutil
from aiohttp import web
from huggingface_hub import hf_hub_download

from modelyard.artifacts.s3 import S3Access
from modelyard.artifacts.store import Store
from modelyard.broker.buckets.rows import Endpoints
from modelyard.broker.connection import connect
from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.vocabulary import Piece, Vocabulary
from modelyard.settings import Settings
from modelyard.system.ports import free_port
from tests.support import samples
from tests.support.buckets import Buckets
from tests.support.servers import minio_server, nats_server
from tests.support.waiting import eventually

TOKENS, REQUESTS, AT_ONCE, SECONDS = 2048, 400, 32, 5
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "benchmark"
WORDS = (Path(__file__).parents[1] / "LICENSE").read_text().split()
RANDOM = random.Random(0)


def instant_engine(port):
    """Eight candidates of 64 tokens, with all the fields that vLLM sends."""
    logprobs = {"tokens": [" word"] * 64, "token_logprobs": [-1.25] * 64, "top_logprobs": [{" word": -1.25}] * 64}
    choice = {"text": " word" * 64, "finish_reason": "length", "logprobs": logprobs | {"text_offset": [*range(64)]}}
    body = json.dumps({"choices": [choice | {"index": index} for index in range(8)]}).encode()

    async def complete(request):
        await request.read()
        return web.Response(body=body, content_type="application/json")

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None)


def exchange():
    return [{"sender": sender, "message": " ".join(RANDOM.choices(WORDS, k=35))} for sender in ("bot", "user")]


def conversation():
    """A little longer than the budget, so that every prompt is full and has to be cut."""
    return [message for _ in range(22) for message in exchange()]


def body_of(history):
    return json.dumps({"memory": "A lighthouse keeper who likes to talk.", "chat_history": history}).encode()


def continuing():
    """Each request has two messages that are new, and has lost the two oldest."""
    history = conversation()
    while True:
        history = history[2:] + exchange()
        yield body_of(history)


async def post(session, url, body):
    started = time.perf_counter()
    async with session.post(url, data=body) as response:
        answer = await response.read()
        assert response.status == 200, answer
    return time.perf_counter() - started, answer


async def rate(session, url, streams):
    """Requests a second, from one client for each stream of bodies."""
    for bodies in streams:
        await post(session, url, next(bodies))
    started, done = time.perf_counter(), 0

    async def client(bodies):
        nonlocal done
        for body in bodies:
            if time.perf_counter() - started > SECONDS:
                return
            await post(session, url, body)
            done += 1

    await asyncio.gather(*map(client, streams))
    return done / (time.perf_counter() - started)


async def measure(session, chat_url, engine_url, vocabulary, gateway):
    prompt = json.loads((await post(session, chat_url, body_of(conversation())))[1])["model_input"]
    tokens = vocabulary.encode([Piece(prompt, True)])
    direct = json.dumps({"prompt": tokens}).encode()
    ours = {"continuing": continuing(), "unseen": (body_of(conversation()) for _ in itertools.count())}
    times = {name: [] for name in ("direct", *ours)}
    for _ in range(REQUESTS):
        times["direct"].append((await post(session, engine_url, direct))[0])
        for name, bodies in ours.items():
            times[name].append((await post(session, chat_url, next(bodies)))[0])
    base, *others = (1000 * median(seconds) for seconds in times.values())
    streams = [iter(list(itertools.islice(continuing(), 300))) for _ in range(AT_ONCE)]
    through = await rate(session, chat_url, streams)
    alone = await rate(session, engine_url, [itertools.repeat(direct)] * AT_ONCE)
    added = " | ".join(f"{one - base:.1f} ms" for one in others)
    megabytes = gateway.memory_info().rss / 1e6
    return f"{len(tokens):,} | {base:.1f} ms | {added} | {through:.0f} | {alone:.0f} | {megabytes:.0f} MB"


async def main(folder, nats, minio, engine_port):
    tokenizer = Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes()
    source = json.loads(Path(hf_hub_download(MODEL, "tokenizer_config.json")).read_bytes())["chat_template"]
    formats = {
        "template": {"prompt_format": "chat_template", "chat_template": ChatTemplate(source=source)},
        "chatml": {"formatter": PRESETS["chatml"]},
        "plain": {"formatter": PRESETS["plain"]},
    }
    port, engine = free_port(), f"http://127.0.0.1:{engine_port}"
    settings = Settings(home=folder, **nats.settings, **minio.settings)
    async with connect(settings) as broker:
        store = Store(S3Access.of(settings), broker.installation)
        store.probe(write=True)
        store.put(samples.REF, "tokenizer.json", tokenizer)
        for name, fields in formats.items():
            uploaded = samples.uploaded(generation_params=GenerationParams(max_input_tokens=TOKENS), **fields)
            for event in (
                samples.submitted(),
                uploaded,
                samples.deployed(),
                samples.checked(),
                ev.Profiled(),
                ev.Scored(),
            ):
                await broker.events.append(name, event)
            await Buckets(broker).endpoints.put(name, Endpoints(urls=[engine]))
        own = {"MODELYARD_HOME": str(folder), "MODELYARD_PORT": str(port), "MODELYARD_ADMIN_KEY": KEY}
        command = [sys.executable, "-m", "modelyard_cli", "serve", "gateway"]
        with subprocess.Popen(
            command, env=os.environ | nats.variables | minio.variables | own, stderr=subprocess.DEVNULL
        ) as gateway:
            try:
                await eventually(Buckets(broker).workers.items)
                print("| Format | Tokens | Direct | Added, continuing | Added, unseen | Chats/s | Direct/s | Memory |")
                print("|---|---|---|---|---|---|---|---|")
                async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {KEY}"}) as session:
                    for name in formats:
                        urls = f"http://127.0.0.1:{port}/models/{name}/chat", f"{engine}/v1/completions"
                        row = await measure(session, *urls, Vocabulary(tokenizer.decode()), psutil.Process(gateway.pid))
                        print(f"| `{name}` | {row} |", flush=True)
            finally:
                gateway.terminate()


if __name__ == "__main__":
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
    chosen_port = free_port()
    multiprocessing.Process(target=instant_engine, args=(chosen_port,), daemon=True).start()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        with nats_server(root) as nats_running, minio_server(root) as minio_running:
            asyncio.run(main(root, nats_running, minio_running, chosen_port))
