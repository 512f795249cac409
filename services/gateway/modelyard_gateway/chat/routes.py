"""Talking to a model, in Modelyard's own shape and in OpenAI's."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from modelyard.domain.chat.messages import Chat, Reply
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.state import State
from modelyard.errors import ModelyardError
from modelyard.inference.vocabulary import Vocabulary
from modelyard_gateway.auth.roles import Anyone, Caller, Chatter
from modelyard_gateway.chat.chat_completion import ChatJob
from modelyard_gateway.chat.guards import chat_model, while_connected, with_chat_model
from modelyard_gateway.chat.openai_format import ChatCompletion, ModelCard, ModelList
from modelyard_gateway.chat.openai_request import CompletionRequest
from modelyard_gateway.chat.openai_sampling import SamplingFields
from modelyard_gateway.chat.text_completion import TextJob
from modelyard_gateway.chat.text_format import TextCompletion, TextRequest
from modelyard_gateway.context import Context
from modelyard_gateway.http.bodies import JsonBody, Route
from modelyard_gateway.http.chat_slots import Slot

router = APIRouter(tags=["Chat"], route_class=Route)
Chunk = dict[str, Any]
Asked = TypeVar("Asked", bound=SamplingFields)
_WRITE_TIMEOUT = 30
# Tools that read OpenAPI 3.1 apply a stream's schema to each of its events.
_EVENT = {"type": "object", "properties": {"data": {"type": "string"}}, "required": ["data"]}
_STREAMED: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {"schema": _EVENT}}}}


@router.post("/models/{submission_id}/chat", response_model=Reply)
async def chat(
    caller: Chatter, submission_id: str, request: Request, conversation: JsonBody[Chat] = Chat()
) -> Response:
    """Continue a conversation with a deployed model."""
    context = caller.context

    async def answer(state: State) -> Reply:
        with context.chats.take(caller.key.key_id, state.submission_id) as slot:
            return await slot.run(context.models.reply(state, conversation, context.settings.chat_timeout))

    reply = await while_connected(request, with_chat_model(caller, submission_id, answer))
    return Response(reply.model_dump_json(), media_type="application/json")


@router.get("/v1/models")
async def list_models(caller: Anyone) -> ModelList:
    """The chat models that this key can talk to, and their aliases."""
    context = caller.context
    await context.projection.catch_up()
    deployed = (one for one in context.projection.live() if one.status == "deployed" and caller.key.talks_to(one))
    chatting = (one for one in deployed if (up := one.get(Uploaded)) and up.kind == "chat" and not one.is_temporary)
    states = {state.submission_id: state for state in chatting}
    aliases = {
        name: states[target] for name, target in (await context.buckets.aliases.targets()).items() if target in states
    }
    return ModelList(data=[ModelCard.of(name, state) for name, state in (aliases | states).items()])


@router.get("/v1/models/{submission_id}")
async def read_model(caller: Anyone, submission_id: str) -> ModelCard:
    """One of them."""
    return ModelCard.of(submission_id, await chat_model(caller, submission_id))


@router.post("/v1/chat/completions", response_model=ChatCompletion, responses=_STREAMED)
async def complete(caller: Chatter, request: Request, asked: JsonBody[CompletionRequest]) -> Response:
    """OpenAI's chat completions, whole or streamed."""
    return await _answer(caller, request, asked, ChatJob)


@router.post("/v1/completions", response_model=TextCompletion, responses=_STREAMED)
async def complete_text(caller: Chatter, request: Request, asked: JsonBody[TextRequest]) -> Response:
    """OpenAI's text completions, whole or streamed. The prompt is continued as it is."""
    return await _answer(caller, request, asked, TextJob)


async def _answer(
    caller: Caller,
    request: Request,
    asked: Asked,
    job_of: Callable[[Context, State, Asked, Vocabulary], ChatJob | TextJob],
) -> Response:
    context = caller.context

    async def respond(state: State) -> Response:
        async with AsyncExitStack() as held:
            slot = held.enter_context(context.chats.take(caller.key.key_id, state.submission_id))
            job = job_of(context, state, asked, await context.models.vocabulary(state))
            if not asked.stream:
                return Response(msgspec.json.encode(await slot.run(job.whole())), media_type="application/json")
            chunks = await held.enter_async_context(aclosing(job.chunks()))
            # Until the first chunk an error can still have its status.
            first = await slot.run(anext(chunks))
            return _EventStream(_events(first, chunks, slot), held.pop_all())

    return await while_connected(request, with_chat_model(caller, asked.model, respond))


async def _events(first: Chunk, rest: AsyncIterator[Chunk], slot: Slot) -> AsyncIterator[str]:
    yield f"data: {json.dumps(first)}\n\n"
    try:
        while chunk := await slot.run(anext(rest, None)):
            yield f"data: {json.dumps(chunk)}\n\n"
    except ModelyardError as error:
        # Released clients take exactly these three fields here.
        yield f"data: {json.dumps({'error': Problem.of(error).model_dump()})}\n\n"
    yield "data: [DONE]\n\n"


class _EventStream(StreamingResponse):
    """Lets go of the engine and of its place among the chats, however the response ends."""

    def __init__(self, events: AsyncIterator[str], held: AsyncExitStack) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(_WRITE_TIMEOUT):
                await send(message)

        async with self._held:
            # The client has stopped reading. The server closes a connection whose response was left unfinished.
            with suppress(TimeoutError):
                await super().__call__(scope, receive, send_in_time)
