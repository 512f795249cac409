"""The HTTP server: the part of vLLM's API that Modelyard uses, with vLLM's request and response formats."""

import json
import logging
import socket
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from contextlib import aclosing
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from modelyard import __version__
from modelyard_engine.api import (
    Body,
    ClassifyRequest,
    CompletionRequest,
    LoadAdapterRequest,
    Request,
    RequestError,
    UnloadAdapterRequest,
)
from modelyard_engine.generation.generator import Generator
from modelyard_engine.scorer import Scorer

log = logging.getLogger(__name__)

MAX_REQUESTS = 128
"""The limit on running and waiting requests together."""
MAX_BODY = 16 * 2**20

_IN_FLIGHT: web.AppKey[set[int]] = web.AppKey("in_flight")
_ADAPTERS: web.AppKey[Collection[str]] = web.AppKey("adapters")
_Body = TypeVar("_Body", bound=Body)
_Asked = TypeVar("_Asked", bound=Request)
_Fields = dict[str, Any]
_Answer = Awaitable[_Fields] | AsyncGenerator[_Fields]


def generator_app(name: str, generator: Generator) -> web.Application:
    app = _app(name, generator.prompts.context_length, "generation_tokens_total", generator.tokens_written)
    app[_ADAPTERS] = generator.adapters

    def answer(asked: CompletionRequest) -> _Answer:
        adapter = None if asked.model in (None, name) else generator.adapters[str(asked.model)]
        return generator.stream(asked, adapter) if asked.stream else generator.complete(asked, adapter)

    async def load_adapter(request: web.Request) -> web.Response:
        asked = _parse(await request.read(), LoadAdapterRequest)
        if asked.lora_name == name:
            raise RequestError(f"The adapter cannot be called `{name}`, which is the base model's name.")
        await generator.load_adapter(asked.lora_name, Path(asked.lora_path))
        log.info("Loaded the adapter %s", asked.lora_name)
        return web.Response(text=f"Loaded the adapter `{asked.lora_name}`.")

    async def unload_adapter(request: web.Request) -> web.Response:
        asked = _parse(await request.read(), UnloadAdapterRequest)
        generator.unload_adapter(asked.lora_name)
        log.info("Unloaded the adapter %s", asked.lora_name)
        return web.Response(text=f"Unloaded the adapter `{asked.lora_name}`.")

    app.router.add_post("/v1/load_lora_adapter", load_adapter)
    app.router.add_post("/v1/unload_lora_adapter", unload_adapter)
    app.router.add_post("/v1/completions", _handler(name, "cmpl", CompletionRequest, answer))
    return app


def scorer_app(name: str, scorer: Scorer) -> web.Application:
    app = _app(name, scorer.prompts.context_length, "prompt_tokens_total", lambda: scorer.tokens_read)
    app.router.add_post("/classify", _handler(name, "classify", ClassifyRequest, scorer.classify))
    return app


def serve(app: web.Application, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT. When a client disconnects, its handler and its generation are cancelled."""
    web.run_app(
        app, sock=listener, handler_cancellation=True, shutdown_timeout=1, backlog=1024, access_log=None, print=None
    )


def _app(name: str, context_length: int, counter: str, count: Callable[[], int]) -> web.Application:
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "modelyard"}

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def version(_: web.Request) -> web.Response:
        return web.json_response({"version": __version__})

    async def models(_: web.Request) -> web.Response:
        adapters = [card | {"id": adapter, "parent": name} for adapter in app[_ADAPTERS]]
        return web.json_response({"object": "list", "data": [card | {"max_model_len": context_length}, *adapters]})

    async def metrics(_: web.Request) -> web.Response:
        """By these the deployer tells a busy engine from a hung one, and sees when its chats have ended."""
        series = {"num_requests_running": len(app[_IN_FLIGHT]), counter: count()}
        label = f"{{model_name={json.dumps(name)}}}"
        return web.Response(text="".join(f"vllm:{key}{label} {value}\n" for key, value in series.items()))

    app = web.Application(middlewares=[_errors], client_max_size=MAX_BODY)
    app[_IN_FLIGHT] = set()
    app[_ADAPTERS] = ()
    app.router.add_get("/metrics", metrics)
    app.add_routes([web.get("/health", health), web.get("/version", version), web.get("/v1/models", models)])
    return app


def _handler(name: str, prefix: str, shape: type[_Asked], answer: Callable[[_Asked], _Answer]) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        in_flight = request.app[_IN_FLIGHT]
        if len(in_flight) >= MAX_REQUESTS:
            raise RequestError(f"The engine already has {MAX_REQUESTS} requests; try again later.", 429)
        in_flight.add(id(request))
        try:
            asked = _parse(await request.read(), shape)
            model = name if asked.model is None else asked.model
            if model != name and model not in request.app[_ADAPTERS]:
                raise RequestError(f"The model `{model}` does not exist; this engine serves `{name}`.", 404)
            head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
            if isinstance(coming := answer(asked), AsyncGenerator):
                return await _stream(request, head, coming)
            return web.json_response(head | await coming)
        finally:
            in_flight.remove(id(request))

    return handle


async def _stream(request: web.Request, head: _Fields, chunks: AsyncGenerator[_Fields]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    async with aclosing(chunks):
        try:
            async for chunk in chunks:
                await response.prepare(request)
                await response.write(f"data: {json.dumps(head | chunk)}\n\n".encode())
        except ConnectionError:
            return response
        except Exception as error:
            # Before the first chunk, an error can still be sent as an HTTP status.
            if not response.prepared:
                raise
            cause = {"message": str(error)[:2000], "code": error.status if isinstance(error, RequestError) else 500}
            await response.write(f"data: {json.dumps({'error': cause})}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


def _parse(body: bytes, shape: type[_Body]) -> _Body:
    try:
        return shape.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field = first["loc"][0] if first["loc"] else "request"
        if field == "structured_outputs":
            field = ".".join(map(str, first["loc"]))
        fault = "the built-in engine has no such field" if first["type"] == "extra_forbidden" else first["msg"]
        raise RequestError(f"{field}: {fault.removeprefix('Value error, ')}") from None


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        status, message = error.status, str(error)
    except web.HTTPError as error:
        status, message = error.status, f"{request.method} {request.path}: {error.text}"
    except Exception as error:
        status, message = 500, f"{type(error).__name__}: {error}"
        log.error("%s failed: %s", request.path, message)
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    body = {"error": {"message": message[:2000], "type": kind, "param": None, "code": status}}
    return web.Response(status=status, text=json.dumps(body), content_type="application/json")
