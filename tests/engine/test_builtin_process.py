"""What the built-in engine promises beyond the contract."""

import asyncio
import os
import shutil
import socket

import pytest

from modelyard.inference.engine_client import EngineClient, EngineError
from modelyard_engine.server import MAX_BODY, MAX_REQUESTS
from tests.engine.checkpoints import PROMPT, Reference, text_of
from tests.engine.running import NAME, Engine, engine_spec
from tests.support.adapters import save_adapter
from tests.support.models import load_weights, save_weights

pytestmark = pytest.mark.slow
CONTEXT_LENGTH = 100_000


@pytest.fixture(scope="module")
def broken(tmp_path_factory, words):
    home = tmp_path_factory.mktemp("broken")
    folder = shutil.copytree(words, home / "model")
    save_weights(folder, {name: tensor for name, tensor in load_weights(folder).items() if name != "lm_head.weight"})
    with Engine(engine_spec(), folder, home / "log") as engine:
        yield engine


@pytest.fixture(scope="module")
def engine(tmp_path_factory, words, broken):
    """On a machine whose driver reports a GPU. `broken` is named so that the two start side by side."""
    home = tmp_path_factory.mktemp("engine")
    (home / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA L4\n")
    (home / "nvidia-smi").chmod(0o755)
    path = {"PATH": f"{home}{os.pathsep}{os.environ['PATH']}"}
    with Engine(engine_spec(context_length=CONTEXT_LENGTH), words, home / "log", environment=path) as running:
        yield running.ready()


@pytest.fixture
def post(engine, session):
    async def post(body=None, **fields):
        content = {"json": {"prompt": PROMPT} | fields} if body is None else {"data": body}
        async with session.post(f"{engine.url}/v1/completions", **content) as response:
            return response.status, await response.json()

    return post


def test_it_warns_when_a_gpu_could_be_running_vllm(engine):
    [warning] = [line for line in engine.lines() if line.startswith("WARNING")]
    assert "NVIDIA L4" in warning
    assert "vLLM" in warning


def test_when_it_cannot_load_its_last_line_names_the_cause(broken):
    assert broken.process.wait(timeout=120) == 1
    assert "lacks 1 of the model's weights: lm_head.weight" in broken.lines()[-1]


def test_a_busy_port_is_named(tmp_path, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Engine(engine_spec(), words, tmp_path / "log", port=port) as engine:
            assert engine.process.wait(timeout=120) == 1
    assert f"cannot listen on 127.0.0.1:{port}" in engine.lines()[-1]


async def test_a_full_queue_refuses_and_clients_that_hang_up_take_their_work_with_them(post):
    # Days of work, served in order: the last request below is answered only if all of it is dropped.
    endless = {"n": 64, "max_tokens": CONTEXT_LENGTH, "ignore_eos": True}
    requests = [asyncio.create_task(post(**endless)) for _ in range(MAX_REQUESTS + 1)]
    [refused], _ = await asyncio.wait(requests, timeout=120, return_when=asyncio.FIRST_COMPLETED)
    assert refused.result()[0] == 429
    for request in requests:
        request.cancel()
    await asyncio.wait(requests)
    async with asyncio.timeout(120):
        while (status := (await post(n=64))[0]) == 429:
            pass
    assert status == 200


async def test_logprobs_come_with_the_likeliest_alternatives(post, reference):
    _, answer = await post(temperature=0, max_tokens=1, logprobs=3)
    values, tokens = reference.next_probabilities(PROMPT).log().topk(3)
    expected = {text_of([token]).strip(): value for token, value in zip(tokens.tolist(), values.tolist(), strict=True)}
    assert answer["choices"][0]["logprobs"]["top_logprobs"] == [pytest.approx(expected, abs=1e-3)]


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({"min_tokens": 2}, 400, "min_tokens: the built-in engine has no such field"),
        ({"structured_outputs": {"grammar": 'start: "w"'}}, 400, "not supported with this model's tokenizer"),
        ({"stream": True, "n": 2}, 400, "stream"),
        ({"prompt_logprobs": 1, "stream": True}, 400, "prompt_logprobs"),
        ({"n": 65}, 400, "n: "),
        ({"n": 2, "temperature": 0}, 400, "n should be 1"),
        ({"stop_token_ids": [512]}, 400, "stop_token_ids"),
        ({"prompt": "w" * 65 * CONTEXT_LENGTH}, 400, "characters"),
        ({"body": b'{"prompt": [1], "top_p": NaN}'}, 400, "top_p"),
        ({"body": b"[" * 100_000}, 400, "Invalid JSON"),
        ({"body": b"[]"}, 400, "request"),
    ],
    ids=["unknown", "grammar", "stream", "read", "n", "greedy n", "stop id", "long text", "nan", "nested", "no object"],
)
async def test_what_it_cannot_honour_is_refused_by_name(post, request_, status, cause):
    answered, answer = await post(**request_)
    assert (answered, answer["error"]["code"]) == (status, status)
    assert cause in answer["error"]["message"]


async def test_a_body_past_the_limit_is_refused(post):
    assert (await post(prompt="w" * MAX_BODY))[0] == 413


@pytest.mark.parametrize("extreme", [{"repetition_penalty": 1e-44}, {"repetition_penalty": 1e300}, {"top_p": 1e-300}])
async def test_an_extreme_value_still_gives_tokens(post, extreme):
    status, answer = await post(max_tokens=4, ignore_eos=True, **extreme)
    assert (status, answer["usage"]["completion_tokens"]) == (200, 4)


async def test_it_takes_adapters_without_the_flags_and_says_why_it_refuses_one(engine, session, post, words, tmp_path):
    client = EngineClient(session, engine.url, NAME)
    with pytest.raises(EngineError, match=r"400.*holds no adapter_config\.json"):
        await client.load_adapter("mine", str(tmp_path), timeout=120)
    await client.load_adapter("mine", str(save_adapter(words, tmp_path)), timeout=120)
    _, answer = await post(model="mine", temperature=0, max_tokens=6)
    expected = text_of(Reference(words, adapter=tmp_path).greedy(PROMPT, 6))
    assert (answer["model"], answer["choices"][0]["text"]) == ("mine", expected)
