"""Faults that a real engine does not produce on demand. test_contract.py has the rest."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.engine_client import EngineClient, EngineError
from tests.support.ports import held_port


def choice(index=0, **fields):
    return {"index": index, "text": f"#{index}", "logprobs": {"token_logprobs": [-1]}, "finish_reason": "stop"} | fields


async def ask(session, handler, timeout=60):
    app = web.Application()
    app.router.add_post("/v1/completions", handler)
    async with Server(app, host="127.0.0.1") as server:
        client = EngineClient(session, str(server.make_url("/")), "model")
        return await client.complete([1], GenerationParams(best_of=2), timeout=timeout)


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
