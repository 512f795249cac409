"""A model's own chat template, and what the uploader learned about it."""

from typing import Literal

from pydantic import BaseModel, JsonValue

MAX_SOURCE_BYTES = 128 * 1024
"""Of each Jinja source. A template travels in the `uploaded` event, which has to fit the broker's payload limit."""

PromptFormat = Literal["formatter", "chat_template"]


class ChatTemplate(BaseModel, frozen=True):
    source: str
    tool_source: str | None = None
    """The template named `tool_use`, which transformers takes for a chat with tools."""
    variables: dict[str, JsonValue] = {}
    """The tokenizer's special tokens, such as `bos_token`, and the submission's `chat_template_kwargs`."""
    content_as_parts: bool = False
    """It takes a message's text only as `[{"type": "text", "text": ...}]`, as some multimodal templates do."""
    end_tokens: list[int] = []
    """The ids of the tokens that end the model's turn, with an answer or with tool calls."""
    reasoning_format: str | None = None
    """How the model marks its reasoning, if it reasons."""
    tool_format: str | None = None
    """How the model writes tool calls, if the template takes tools and the calls can be parsed."""
