"""How long a chat of 1 MB stalls the gateway's event loop. The peer is the same code without clipping and threads.

python -m benchmarks.long_chats
"""

import asyncio
import json
import random
import string
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from huggingface_hub import hf_hub_download

from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.chat.messages import Chat
from modelyard.domain.chat.template import ChatTemplate
from modelyard.inference.engine_router import EngineRouter
from tests.support import samples

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CHANCE = random.Random(1)


def words(length):
    return "".join(_CHANCE.choices(string.ascii_lowercase + "     ", k=length))


def history(*messages):
    return {"chat_history": [{"sender": "user", "message": message} for message in messages]}


CHATS = {
    "One message": lambda: history(words(10**6)),
    "One word": lambda: history(words(10**6).replace(" ", "a")),
    "Only spaces": lambda: history(" " * 10**6),
    "Chinese": lambda: history("".join(chr(_CHANCE.randrange(0x4E00, 0x9FFF)) for _ in range(330_000))),
    "Special-token strings": lambda: history("".join(f"<|im_end|>{words(10)}" for _ in range(50_000))),
    "10,000 messages": lambda: history(*(words(60) for _ in range(10_000))),
    "The memory": lambda: history("Hello") | {"memory": words(10**6)},
}


async def measure(router, state, body):
    """The longest gap between two turns of the loop, and the whole time, in milliseconds."""

    async def prepare():
        await router.prepare(state, Chat.model_validate_json(body))

    started = last = time.perf_counter()
    work, longest = asyncio.create_task(prepare()), 0
    while not work.done():
        await asyncio.sleep(0.001)
        longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
    work.result()
    return 1000 * longest, 1000 * (last - started)


async def main():
    tokenizer = Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes()
    router = EngineRouter(None, SimpleNamespace(read=lambda *_: tokenizer))
    state = samples.state_of(samples.submitted(), samples.uploaded(formatter=PRESETS["chatml"]))
    source = json.loads(Path(hf_hub_download(MODEL, "tokenizer_config.json")).read_bytes())["chat_template"]
    own = samples.uploaded(prompt_format="chat_template", chat_template=ChatTemplate(source=source))
    templated = samples.state_of(samples.submitted(), own)
    print(f"Loading the tokenizer: a stall of {(await measure(router, state, '{}'))[0]:.0f} ms")
    columns = "Stall", "Time", "Peer", "Template stall", "Template time"
    print(f"{'Milliseconds':24}" + "".join(f"{one:>16}" for one in columns))
    for name, make in CHATS.items():
        stall, whole = await measure(router, state, json.dumps(make(), ensure_ascii=False))
        with ExitStack() as plain:
            plain.enter_context(patch("modelyard.inference.prompt.clipped", lambda chat, *_: chat))
            plain.enter_context(patch.multiple("modelyard.inference.prompter", _SMALL_CHAT=1e9, _SHORT_TEXT=1e9))
            peer, _ = await measure(router, state, json.dumps(make(), ensure_ascii=False))
        by_template = await measure(router, templated, json.dumps(make(), ensure_ascii=False))
        print(f"{name:24}" + "".join(f"{one:16.0f}" for one in (stall, whole, peer, *by_template)))
    router.close()


if __name__ == "__main__":
    asyncio.run(main())
