"""A row as an example. It is validated as a chat is, so that what is stored can be served. Pure."""

import hashlib
import json
import unicodedata
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ValidationError

from modelyard.domain.chat.conversation import SYSTEM_ROLES, Conversation
from modelyard.domain.chat.messages import Chat
from modelyard.domain.evaluations.dataset import Example
from modelyard.domain.validation_messages import validation_message
from modelyard.errors import ModelyardError
from modelyard.parsing.chats import MAX_BYTES
from modelyard_gateway.chat.openai_messages import ConversationFields


def example_of(row: int, fields: dict[str, Any]) -> Example:
    """Raises ValueError with what is wrong."""
    _require_storable(fields)
    model: type[BaseModel] = Chat if "chat_history" in fields else ConversationFields
    try:
        valid = model.model_validate(fields)
    except ValidationError as error:
        raise ValueError(validation_message(error, model)) from None
    except ModelyardError as error:
        raise ValueError(error.message) from None
    assert isinstance(valid, Chat | ConversationFields)
    chat, reference = _split_chat(valid) if isinstance(valid, Chat) else _split_conversation(valid.conversation())
    return Example(row=row, chat=chat, reference=reference if reference.strip() else None)


def prompt_hash(example: Example) -> bytes:
    """The same for rows that ask the same, whatever their references and the space around their messages."""
    chat, conversation = example.chat, Conversation.of(example.chat)
    turns = [{**turn, "content": turn["content"].strip()} for turn in conversation.messages]
    names = isinstance(chat, Chat) and chat.model_dump(include={"bot_name", "user_name"}, exclude_defaults=True)
    asked = [turns, conversation.tools, conversation.template_kwargs, names or None]
    return hashlib.sha256(unicodedata.normalize("NFC", json.dumps(asked, ensure_ascii=False)).encode()).digest()


def _require_storable(fields: dict[str, Any]) -> None:
    try:
        size = len(json.dumps(fields, ensure_ascii=False, allow_nan=False).encode())
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair, which is no character") from None
    except ValueError:
        raise ValueError("it holds NaN or Infinity, which JSON does not have") from None
    if size > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB for one conversation")


def _split_conversation(conversation: Conversation) -> tuple[Conversation, str]:
    turns, reference = conversation.messages, ""
    if turns[-1]["role"] == "assistant":
        # What is said beside a call of a tool is not the whole reply.
        turns, reference = turns[:-1], "" if "tool_calls" in turns[-1] else turns[-1]["content"]
    said = [turn for turn in turns if turn["role"] not in SYSTEM_ROLES]
    if not any(turn["role"] == "user" for turn in said):
        raise ValueError("it has no message from the user")
    if said[-1]["role"] == "assistant":
        raise ValueError("it ends with two replies in a row")
    if said[-1]["role"] == "user" and not said[-1]["content"].strip():
        raise ValueError("the user's last message is empty")
    return replace(conversation, messages=turns), reference


def _split_chat(chat: Chat) -> tuple[Chat, str]:
    history, reference = chat.chat_history, ""
    if history and not chat.is_users(history[-1]):
        history, reference = history[:-1], history[-1].message
    if not (chat.prompt.strip() or any(one.message.strip() for one in history)):
        raise ValueError("it has no prompt and no message to answer")
    return chat.model_copy(update={"chat_history": history}), reference
