"""The route that builds a chat's prompt and sends it to no engine."""

import json
from typing import Any, Self

from fastapi import APIRouter
from pydantic import Field, model_validator

from modelyard.broker.rpc.inspect import Preview
from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.template import PromptFormat
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.recipe import Feature
from modelyard.errors import OperatorError
from modelyard.parsing.submissions import SubmitRequest, read_fields, validate
from modelyard_gateway.auth.roles import Anyone, Caller
from modelyard_gateway.chat.openai_messages import ConversationFields
from modelyard_gateway.http.bodies import JsonBody, Route
from modelyard_gateway.http.errors import Refusal, no_such_submission, not_supported
from modelyard_gateway.submissions.inspect import inspect_model

router = APIRouter(prefix="/models", tags=["Submissions"], route_class=Route)


class PreviewRequest(ConversationFields, extra="forbid"):
    submission: dict[str, Any] | None = Field(default=None, description="As for `POST /models/submit`.")
    submission_id: str | None = Field(default=None, description="An id or an alias.")

    @model_validator(mode="after")
    def _names_one_model(self) -> Self:
        if (self.submission is None) == (self.submission_id is None):
            raise ValueError("Give either submission or submission_id")
        return self


@router.post("/preview")
async def preview(caller: Anyone, asked: JsonBody[PreviewRequest]) -> Preview:
    """The exact prompt that a chat would get. No weights move, and no engine wakes."""
    if asked.submission_id is not None:
        return await _of_submitted(caller, asked.submission_id, asked.conversation())
    caller.require("admin", "developer", to="preview a model that is not submitted")
    request = validate(read_fields(json.dumps(asked.submission, ensure_ascii=False).encode()))
    return await _of_repo(caller, request, asked.conversation())


async def _of_submitted(caller: Caller, name: str, conversation: Conversation) -> Preview:
    """For whoever may chat with it, since a reply has its prompt too."""
    context = caller.context
    state = await context.buckets.aliases.state(name)
    if not (state.exists and caller.key.talks_to(state)):
        raise no_such_submission(name)
    if state.ended or not state.get(Uploaded):
        message = f"{state.submission_id} is {state.status}, and its tokenizer is not in the store."
        hint = "Wait until it is uploaded, or preview its repo." if state.live else "Preview its repo."
        raise Refusal("not_serving", message, hint)
    recipe = state.require(Uploaded).recipe
    _require_honoured(conversation, recipe.prompt_format, recipe.supports)
    with context.chats.take(caller.key.key_id, state.submission_id) as slot:
        prompt = await slot.run(context.models.prepare(state, conversation))
    return Preview(model_input=prompt.text, tokens=prompt.tokens, dropped_input_tokens=prompt.dropped)


async def _of_repo(caller: Caller, request: SubmitRequest, conversation: Conversation) -> Preview:
    verdict = await inspect_model(caller, request, preview=conversation)
    if error := verdict.error:
        raise Refusal(error.code, error.message, error.hint)
    if not (verdict.plan and verdict.preview):
        message = "The uploader that answered is of an older release, which makes no previews."
        raise OperatorError("upgrade_unfinished", message, "Finish the upgrade, and try again.")
    _require_honoured(conversation, verdict.plan.prompt_format, verdict.plan.supports)
    return verdict.preview


def _require_honoured(conversation: Conversation, prompt_format: PromptFormat, supports: list[Feature]) -> None:
    """A chat that the model would refuse has no prompt."""
    if conversation.uses_tools and "tools" not in supports:
        raise not_supported("tools", "See what `modelyard inspect` says that it supports.", by="this model")
    if conversation.template_kwargs and prompt_format != "chat_template":
        raise not_supported("chat_template_kwargs", "It does not use a chat template.", by="this model")
