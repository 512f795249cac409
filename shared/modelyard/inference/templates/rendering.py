"""What a chat template is given for a conversation: the same variables as `apply_chat_template` gives it."""

from collections.abc import Iterator
from typing import Any

from modelyard.domain.chat.conversation import Conversation, Turn
from modelyard.domain.chat.template import ChatTemplate
from modelyard.errors import SubmissionError
from modelyard.inference.templates.dialect import compiled, reason
from modelyard.inference.templates.repairs import attempts

_PREVIEW = "`modelyard preview` shows the prompt for a chat. An explicit `formatter` does without the template."


def failure(cause: str) -> SubmissionError:
    return SubmissionError("template_failed", f"The model's chat template {cause}", _PREVIEW)


def refusal(why: str) -> SubmissionError:
    return failure(f"refuses this chat: {why}")


def source_for(template: ChatTemplate, conversation: Conversation) -> str:
    return (conversation.tools and template.tool_source) or template.source


def variables_to_try(
    template: ChatTemplate, conversation: Conversation, generation_prompt: bool
) -> Iterator[dict[str, Any]]:
    """For the conversation as it is, and then for each repair of it."""
    messages = conversation.messages
    # A template that does not know OpenAI's newer name for system messages may leave them out without an error.
    if "developer" in [turn["role"] for turn in messages] and "developer" not in source_for(template, conversation):
        messages = [{**turn, "role": "system"} if turn["role"] == "developer" else turn for turn in messages]
    variables = {"documents": None, **template.variables, **conversation.template_kwargs}
    variables |= {"tools": conversation.tools or None, "add_generation_prompt": generation_prompt}
    for attempt in attempts(messages):
        yield variables | {"messages": _messages(template, attempt)}


def _messages(template: ChatTemplate, turns: list[Turn]) -> list[Any]:
    messages: list[Any] = [
        {"thinking": turn["reasoning_content"], **turn} if "reasoning_content" in turn else turn for turn in turns
    ]
    if template.content_as_parts:
        return [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    return messages


def render(template: ChatTemplate, conversation: Conversation, *, generation_prompt: bool = True) -> str:
    """In this process and without limits, so only for a process that is limited itself."""
    reasons = []
    for variables in variables_to_try(template, conversation, generation_prompt):
        try:
            return compiled(source_for(template, conversation)).render(variables)
        except MemoryError:
            raise
        except Exception as error:
            reasons.append(reason(error))
    raise refusal(reasons[0])
