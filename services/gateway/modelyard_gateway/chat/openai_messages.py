"""The messages and tools of an OpenAI request, and the conversation that they stand for. Pure."""

import json
from typing import Any, Literal

from pydantic import BaseModel, Field

from modelyard.domain.chat.conversation import Conversation, Role, ToolCall, Turn
from modelyard.domain.chat.messages import MAX_MESSAGES


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class CalledFunction(BaseModel):
    name: str
    arguments: str


class OpenAiToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction

    def as_call(self) -> ToolCall:
        arguments = json.loads(self.function.arguments or "{}")
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class OpenAiMessage(BaseModel):
    role: Role
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[OpenAiToolCall] | None = None
    tool_call_id: str | None = None

    def as_turn(self) -> Turn:
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        turn: Turn = {"role": self.role, "content": text}
        if self.name:
            turn["name"] = self.name
        if self.reasoning_content:
            turn["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            turn["tool_calls"] = [call.as_call() for call in self.tool_calls]
        if self.tool_call_id:
            turn["tool_call_id"] = self.tool_call_id
        return turn


class ConversationFields(BaseModel):
    """The fields of a request that decide its prompt."""

    messages: list[OpenAiMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        return Conversation([one.as_turn() for one in self.messages], self.tools, self.chat_template_kwargs)
