"""The messages and tools of an OpenAI request, and the conversation that they stand for. Pure."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, Field, field_validator, model_validator
from pydantic_core import from_json

from modelyard.domain.chat.conversation import Conversation, Role, ToolCall, Turn
from modelyard.domain.chat.messages import MAX_MESSAGES
from modelyard.domain.submissions.submission import TemplateKwargs
from modelyard_gateway.http.errors import not_supported

MAX_TOOLS = 128
MAX_NESTING = 32
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


def _shallow(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return value
    raise ValueError(f"is nested more than {MAX_NESTING} deep")


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool stays as it was sent, because templates print it with its own keys in their own order."""
    if tool.get("type", "function") != "function":
        raise not_supported(f"A tool of the type {tool['type']!r}", "Send only functions.", param="tools")
    function = tool.get("function")
    if not (
        isinstance(function, dict) and isinstance(name := function.get("name"), str) and _TOOL_NAME.fullmatch(name)
    ):
        raise ValueError("needs a function whose name is 1 to 128 letters, digits, dots, dashes and underscores")
    if not isinstance(function.get("parameters") or {}, dict):
        raise ValueError("has parameters that are not a JSON schema")
    return tool


JsonObject = Annotated[dict[str, Any], AfterValidator(_shallow)]
Tool = Annotated[JsonObject, AfterValidator(_checked_tool)]


class TextPart(BaseModel):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, part: object) -> object:
        if isinstance(part, dict) and isinstance(kind := part.get("type"), str) and kind != "text":
            raise not_supported(f"Content of the type {kind!r}", "Send only text.", param="messages")
        return part


class CalledFunction(BaseModel):
    name: str
    arguments: str

    @field_validator("arguments")
    @classmethod
    def _is_an_object(cls, arguments: str) -> str:
        try:
            value = from_json(arguments or "{}")
        except ValueError as error:
            raise ValueError(f"is not JSON: {error}") from None
        if not isinstance(value, dict):
            raise ValueError("should be a JSON object")
        _shallow(value)
        return arguments


class OpenAiToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction

    def as_call(self) -> ToolCall:
        arguments = from_json(self.function.arguments or "{}")
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class OpenAiMessage(BaseModel):
    role: Role
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[OpenAiToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_nothing_unsupported(cls, message: object) -> object:
        if isinstance(message, dict):
            if message.get("role") == "function" or message.get("function_call"):
                raise not_supported("function_call", "Use `tool_calls` and the role `tool`.", param="messages")
            if message.get("audio"):
                raise not_supported("audio", "Send only text.", param="messages")
        return message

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
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS)
    chat_template_kwargs: TemplateKwargs = {}

    @field_validator("tools")
    @classmethod
    def _have_their_own_names(cls, tools: list[Tool]) -> list[Tool]:
        if len({tool["function"]["name"] for tool in tools}) < len(tools):
            raise ValueError("has two functions of the same name")
        return tools

    def conversation(self) -> Conversation:
        return Conversation([one.as_turn() for one in self.messages], self.tools, self.chat_template_kwargs)
