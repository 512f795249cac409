"""Checks that the chat routes share: access to the model, and client disconnects."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import Request

from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.state import State
from modelyard.inference.engine_client import EngineError
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.http.errors import Refusal, no_such_submission

T = TypeVar("T")


async def chat_model(caller: Caller, name: str) -> State:
    state = await caller.context.models.routing.state(name)
    if not (state.exists and caller.key.talks_to(state)):
        raise no_such_submission(name)
    if not state.takes_requests:
        hint = "Wait until it is deployed." if state.live else "Resubmit it."
        raise Refusal("not_serving", f"{state.submission_id} is {state.status}, so it takes no chats.", hint)
    if state.require(Uploaded).kind == "scorer":
        message = f"{state.submission_id} is a scorer, and writes no text."
        raise Refusal("not_a_chat_model", message, "Choose a chat model.")
    return state


async def with_chat_model(caller: Caller, name: str, work: Callable[[State], Awaitable[T]]) -> T:
    """If an alias has moved and its old model has gone while `work` ran, the new model gets the chat."""
    state = await chat_model(caller, name)
    try:
        return await work(state)
    except EngineError as error:
        holder = await caller.context.models.routing.state(name)
        if error.code != "engine_unreachable" or holder.submission_id == state.submission_id:
            raise
    return await work(await chat_model(caller, name))


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """For after the body is read, when all that the client can still say is that it has gone."""
    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise Refusal("invalid_request", "The client hung up.")
    finally:
        gone.cancel()
        if task.cancel():
            await asyncio.wait([task])
