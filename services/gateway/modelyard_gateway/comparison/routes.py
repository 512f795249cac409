"""The route that compares two submissions: their recipes, their figures, and their replies to one chat."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from modelyard.domain.chat.messages import Chat, Reply
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.differences import between, recipe_of
from modelyard.domain.submissions.record import Record
from modelyard.errors import ModelyardError
from modelyard_gateway.auth.roles import AdminOrDeveloper, Caller
from modelyard_gateway.chat.guards import chat_model, while_connected
from modelyard_gateway.comparison.figures import ComparedFigure, figures_of
from modelyard_gateway.http.bodies import JsonBody, Route
from modelyard_gateway.records.load_records import records_of

router = APIRouter(tags=["Submissions"], route_class=Route)
MAX_NAME = 256


class NewComparison(BaseModel, extra="forbid"):
    left: str = Field(min_length=1, max_length=MAX_NAME, description="An id or an alias.")
    right: str = Field(min_length=1, max_length=MAX_NAME)
    chat: Chat | None = Field(default=None, description="Without it, neither model is asked or woken.")


class ComparedModel(BaseModel):
    record: Record
    reply: Reply | None = None
    error: Problem | None = Field(default=None, description="Why it gave no reply to the chat.")


class ComparedField(BaseModel):
    field: str
    left: Any
    right: Any


class Comparison(BaseModel):
    left: ComparedModel
    right: ComparedModel
    differences: list[ComparedField]
    notes: list[str] = Field(description="What `differences` cannot say. Without any, it is complete.")
    figures: list[ComparedFigure]


@router.post("/models/compare")
async def compare(caller: AdminOrDeveloper, request: Request, asked: JsonBody[NewComparison]) -> Comparison:
    """Two submissions side by side. If one of them cannot reply, the rest is still given."""
    states = [await caller.readable(name) for name in (asked.left, asked.right)]
    left, right = sides = [ComparedModel(record=record) for record in await records_of(caller, states)]
    if asked.chat:
        left, right = await while_connected(request, _both_reply(caller, sides, asked.chat))
    differences = between(*(recipe_of(side.record.model_dump(mode="json")) for side in sides))
    return Comparison(
        left=left,
        right=right,
        differences=[ComparedField(**difference._asdict()) for difference in differences],
        notes=list(dict.fromkeys(note for side in sides if (note := _what_is_unknown(side.record)))),
        figures=figures_of(left.record, right.record),
    )


async def _both_reply(caller: Caller, sides: list[ComparedModel], chat: Chat) -> list[ComparedModel]:
    context = caller.context

    async def with_reply(record: Record) -> ComparedModel:
        try:
            state = await chat_model(caller, record.submission_id)
            with context.chats.take(caller.key.key_id, state.submission_id) as slot:
                reply = await slot.run(context.models.reply(state, chat, context.settings.chat_timeout))
        except ModelyardError as error:
            return ComparedModel(record=record, error=Problem.of(error))
        return ComparedModel(record=record, reply=reply)

    answered = await asyncio.gather(*(with_reply(side.record) for side in sides))
    # One of the two may have taken the gateway's last slot from the other.
    return [
        await with_reply(side.record) if side.error and side.error.code == "too_many_chats" else side
        for side in answered
    ]


def _what_is_unknown(record: Record) -> str | None:
    name = record.submission_id
    if record.artifact:
        return None
    if not record.model_repo:
        return f"{name} was never a valid submission, so it has no recipe."
    if record.imported:
        return f"{name} is imported history, so its weights are not known."
    state = "is not prepared yet" if record.status == "pending" else "was never prepared"
    return f"{name} {state}, so its weights, and the prompt and lengths that it left open, are not compared."
