"""Talking to a model, in Modelyard's own shape and in OpenAI's."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from modelyard.domain.chat.messages import Chat, Reply
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.state import State
from modelyard.errors import ModelyardError
from modelyard_gateway.auth.roles import Anyone
from modelyard_gateway.chat.guards import chat_model, in_flight, while_connected
from modelyard_gateway.chat.openai_format import ChatCompletion, Completion, CompletionRequest, ModelCard, ModelList
from modelyard_gateway.context import Context
from modelyard_gateway.http.bodies import JsonBody, Route

router = APIRouter(tags=["Chat"], route_class=Route)
Chunk = dict[str, Any]
# Tools that read OpenAPI 3.1 apply a stream's schema to each of its events.
_EVENT = {"type": "object", "properties": {"data": {"type": "string"}}, "required": ["data"]}
_STREAMED: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {"schema": _EVENT}}}}


@router.post("/models/{submission_id}/chat", response_model=Reply)
async def chat(caller: Anyone, submission_id: str, request: Request, conversation: JsonBody[Chat] = Chat()) -> Response:
    """Continue a conversation with a deployed model."""
    context = caller.context
    with in_flight(context):
        state = await chat_model(caller, submission_id)
        reply = await while_connected(request, context.models.reply(state, conversation, context.settings.chat_timeout))
    return Response(reply.model_dump_json(), media_type="application/json")


@router.get("/v1/models")
async def list_models(caller: Anyone) -> ModelList:
    """The chat models that this key can talk to, and their aliases."""
    context = caller.context
    await context.projection.catch_up()
    deployed = (one for one in context.projection.live() if one.status == "deployed" and caller.key.talks_to(one))
    states = {state.submission_id: state for state in deployed if (up := state.get(Uploaded)) and up.kind == "chat"}
    aliases = {
        name: states[target] for name, target in (await context.buckets.aliases.targets()).items() if target in states
    }
    return ModelList(data=[ModelCard.of(name, state) for name, state in (aliases | states).items()])


@router.get("/v1/models/{submission_id}")
async def read_model(caller: Anyone, submission_id: str) -> ModelCard:
    """One of them."""
    return ModelCard.of(submission_id, await chat_model(caller, submission_id))


@router.post("/v1/chat/completions", response_model=ChatCompletion, responses=_STREAMED)
async def complete(caller: Anyone, request: Request, asked: JsonBody[CompletionRequest]) -> Response:
    """OpenAI's chat completions, whole or streamed."""
    context = caller.context
    async with AsyncExitStack() as held:
        held.enter_context(in_flight(context))
        state = await chat_model(caller, asked.model)
        completion = Completion(state.submission_id)
        if not asked.stream:
            params, timeout = asked.params(state.require(Uploaded).generation_params), context.settings.chat_timeout
            answer = await while_connected(
                request, context.models.answer(state, asked.chat(), params, timeout, asked.seed)
            )
            return JSONResponse(completion.whole(answer, asked.n))
        chunks = await held.enter_async_context(aclosing(_chunks(context, state, asked, completion)))
        # Until the first chunk an error can still have its status.
        first = await while_connected(request, anext(chunks))
        return _EventStream(_events(first, chunks), held.pop_all())


async def _chunks(
    context: Context, state: State, asked: CompletionRequest, completion: Completion
) -> AsyncGenerator[Chunk]:
    params, timeout = asked.params(state.require(Uploaded).generation_params), context.settings.chat_timeout
    if params.best_of > 1:
        # Which candidate wins is known only when all are written.
        answer = await context.models.answer(state, asked.chat(), params, timeout, asked.seed)
        for index, (candidate, _) in enumerate(answer.ranking.candidates[: asked.n]):
            text = candidate._replace(text=candidate.text.strip())
            yield completion.chunk(answer.prompt, index, text) | completion.judged(answer.ranking)
    else:
        async with aclosing(context.models.stream(state, asked.chat(), params, timeout, asked.seed)) as parts:
            async for prompt, part in parts:
                yield completion.chunk(prompt, 0, part)
    if asked.stream_options.include_usage:
        yield completion.usage_chunk()


async def _events(first: Chunk, rest: AsyncIterator[Chunk]) -> AsyncIterator[str]:
    yield f"data: {json.dumps(first)}\n\n"
    try:
        async for chunk in rest:
            yield f"data: {json.dumps(chunk)}\n\n"
    except ModelyardError as error:
        yield f"data: {json.dumps({'error': Problem.of(error).model_dump()})}\n\n"
    yield "data: [DONE]\n\n"


class _EventStream(StreamingResponse):
    """Lets go of the engine and of its place among the chats, however the response ends."""

    def __init__(self, events: AsyncIterator[str], held: AsyncExitStack) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)
