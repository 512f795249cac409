"""Faults that a real engine does not produce on demand. test_contract.py has the rest."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import reduce

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.engine_client import Decoding, EngineClient, EngineError
from tests.support.ports import held_port


def choice(index=0, **fields):
    return {"index": index, "text": f"#{index}", "logprobs": {"token_logprobs": [-1]}, "finish_reason": "stop"} | fields


@asynccontextmanager
async def client_of(session, handler):
    app = web.Application()
    app.router.add_post("/v1/completions", handler)
    async with Server(app, host="127.0.0.1") as server:
        yield EngineClient(session, str(server.make_url("/")), "model")


async def ask(session, handler, timeout=60, **decoding):
    async with client_of(session, handler) as client:
        return await client.complete([1], GenerationParams(best_of=2), timeout=timeout, decoding=Decoding(**decoding))


def answering(body, status=200):
    async def handler(_):
        return web.Response(body=body, status=status) if type(body) is bytes else web.json_response(body, status=status)

    return handler


async def test_candidates_come_in_the_order_of_their_index(session):
    candidates = await ask(session, answering({"choices": [choice(1), choice(0)]}))
    assert [candidate.text for candidate in candidates] == ["#0", "#1"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"error": {"message": "CUDA out of memory"}}, 500, "500: CUDA out of memory$"),
        (b"<html>Bad \xff gateway" + b"!" * 10**5, 502, "502: <html>Bad . gateway!{900,999}$"),
        (b"", 503, r"503: \(no message\)"),
        (b"half a {", 200, "malformed.*half a"),
        ({"error": {"message": "the core died"}}, 200, "choices.*the core died"),
        ({"choices": [choice(0)]}, 200, "1 of 2 candidates"),
        ({"choices": [choice(0), choice(1, finish_reason="abort")]}, 200, "1 of 2.*abort"),
        ({"choices": [choice(0), choice(1, logprobs={"token_logprobs": [float("nan")]})]}, 200, "malformed.*NaN"),
    ],
    ids=["error", "not json", "empty", "cut off", "error as 200", "too few", "aborted", "nan"],
)
async def test_a_failure_or_a_malformed_answer_is_quoted(session, body, status, cause):
    with pytest.raises(EngineError, match=cause) as failure:
        await ask(session, answering(body, status))
    assert failure.value.code == "engine_failed"


@pytest.mark.parametrize("timeout", [0.05, 0])
async def test_an_engine_that_never_answers_times_out(session, timeout):
    async def silent(_):
        await asyncio.Event().wait()

    with pytest.raises(EngineError) as failure:
        await ask(session, silent, timeout)
    assert failure.value.code == "engine_timeout"


async def test_an_engine_that_dies_in_mid_request_is_unreachable(session):
    async def dying(request):
        request.transport.abort()
        return web.Response()

    with pytest.raises(EngineError) as failure:
        await ask(session, dying)
    assert failure.value.code == "engine_unreachable"


async def test_an_engine_that_does_not_listen_is_unreachable_and_named(session):
    url = f"http://127.0.0.1:{held_port()}"
    with pytest.raises(EngineError, match=url) as failure:
        await EngineClient(session, url, "model").version(timeout=60)
    assert failure.value.code == "engine_unreachable"


async def test_a_plain_request_has_only_the_fields_that_older_engines_take(session):
    async def handler(request):
        sent.update(await request.json())
        return web.json_response({"choices": [choice(0), choice(1)]})

    sent = {}
    await ask(session, handler, logit_bias={})
    sampling = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
    others = {"model", "prompt", "n", "max_tokens", "stop", "stop_token_ids", "seed", "ignore_eos", "logprobs"}
    assert set(sent) == sampling | others


@pytest.mark.parametrize(
    "said",
    [
        "logit_bias: the built-in engine has no such field",
        "prompt_logprobs: Input should be 0",
        "prompt_logprobs: the prompt may have 1024 tokens, but has 1500.",
    ],
)
async def test_an_older_engines_refusal_says_what_to_do(session, said):
    async with client_of(session, answering({"error": {"message": said}}, 400)) as client:
        with pytest.raises(EngineError, match=f"older release.*{said}") as refusal:
            await client.read([1, 2], top_logprobs=1, timeout=60)
    assert (refusal.value.code, refusal.value.status) == ("option_refused", 400)


@pytest.mark.parametrize(
    ("decoding", "code"), [({"json_schema": {}}, "option_refused"), ({"top_logprobs": 1}, "engine_failed")]
)
async def test_an_answer_that_ignores_an_option_is_an_error(session, decoding, code):
    with pytest.raises(EngineError) as failure:
        await ask(session, answering({"choices": [choice(0), choice(1)]}), **decoding)
    assert failure.value.code == code


def nested(depth):
    return reduce(lambda inner, _: {"items": inner}, range(depth - 1), {})


def references(targets, **more):
    return {"$defs": {str(number): {"$ref": f"#/$defs/{target}"} | more for number, target in enumerate(targets)}}


@pytest.mark.parametrize(
    ("decoding", "cause"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "1,025 tokens"),
        ({"json_schema": {"const": "a" * 2**16}}, "limit is 65,536"),
        ({"json_schema": nested(65)}, "64 levels"),
        ({"json_schema": nested(5000)}, "64 levels"),
        ({"json_schema": {"maxItems": 2**31 - 1}}, "maxItems"),
        ({"json_schema": {"anyOf": [{"minItems": 6e4}, {"maxItems": 10**400}]}}, "maxItems"),
        ({"json_schema": references(range(1, 300))}, "too many .ref"),
        ({"json_schema": references([0] * 300, **{"$id": "other"})}, "too many .ref"),
    ],
    ids=["biases", "size", "nesting", "recursion", "items", "huge items", "chain", "ids"],
)
async def test_an_option_that_could_end_an_engine_is_never_sent(session, decoding, cause):
    with pytest.raises(EngineError, match=cause) as refusal:
        await ask(session, answering(b"", 500), **decoding)
    assert (refusal.value.code, refusal.value.status) == ("option_refused", 400)


@pytest.mark.parametrize(
    "schema", [nested(64), references([0] * 300), {"properties": {"maxItems": {}, "$ref": {}}}], ids=len
)
async def test_a_schema_within_the_limits_is_sent(session, schema):
    handler = answering({"choices": [choice(0, text="1"), choice(1, text="2")]})
    assert [candidate.text for candidate in await ask(session, handler, json_schema=schema)] == ["1", "2"]


async def test_a_stream_takes_a_part_of_any_length(session):
    text = "word " * 400_000
    async with client_of(
        session, answering(f"data: {json.dumps({'choices': [choice(text=text)]})}\n\n".encode())
    ) as client:
        assert [part.text async for part in client.stream([1], GenerationParams(), timeout=60)] == [text]
