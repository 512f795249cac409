"""A row in any of the usual shapes, as OpenAI's messages or as our own chat. The gateway validates the result."""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

from modelyard.domain.chat.messages import Chat
from modelyard.parsing.chats import CHAT_FIELDS

CONVERSATION_KEYS = ("messages", "conversations", "conversation", "turns", "chat_history")
PROMPT_KEYS = ("prompt", "instruction", "question", "query", "user", "input", "text")
"""In order of preference."""
_CONTEXT_KEYS = ("input", "context")
_REFERENCE_KEYS = ("reference", "output", "completion", "response", "answer", "assistant", "chosen")
_SYSTEM_KEYS = ("system", "system_prompt")
TEXT_KEYS = tuple(dict.fromkeys((*PROMPT_KEYS, *_CONTEXT_KEYS, *_REFERENCE_KEYS, *_SYSTEM_KEYS)))
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}


class Shaped(NamedTuple):
    fields: dict[str, Any]
    """Those of a `Chat` if it has `chat_history`, and else those of an OpenAI request. A reference is the last turn."""
    has_later_turns: bool = False
    """It has questions that follow replies which the file lacks. They are left out."""


@lru_cache(maxsize=1024)
def plain_key(key: str) -> str:
    """`System Prompt` is `system_prompt`."""
    return re.sub(r"[\W_]+", "_", key.lower()).strip("_")


def is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = set(map(plain_key, value))
    return keys >= {"from", "value"} or ("role" in keys and not keys.isdisjoint(("content", "tool_calls")))


def shape(row: object) -> Shaped:
    """Raises ValueError with what is wrong."""
    if isinstance(row, str):
        row = {"prompt": row}
    elif isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise ValueError("it should be a JSON object")
    if is_message(row):
        raise ValueError("it is one message, and a row should be a whole conversation")
    given = _given(row)
    if "chat_history" in given or "memory" in given:
        return Shaped({"chat_history": []} | {key: given[key] for key in Chat.model_fields if key in given})
    has_later_turns = False
    if key := _first(given, ("messages", "conversations", "conversation")):
        messages = _messages(given[key], key)
    elif "turns" in given:
        messages, has_later_turns = _first_question(given)
    else:
        messages = _instruction(given)
    if messages and _role(messages[-1]) != "assistant":
        messages += _reference(given)
    if (key := _first(given, _SYSTEM_KEYS)) and not (messages and _role(messages[0]) == "system"):
        messages.insert(0, {"role": "system", "content": _text(given[key], key)})
    fields = {key: given[key] for key in CHAT_FIELDS if key in given} | {"messages": messages}
    if isinstance(tools := fields.get("tools"), str):
        # Tables and Arrow have no type for them, so they are often kept as text.
        try:
            fields["tools"] = json.loads(tools)
        except (ValueError, RecursionError):
            raise ValueError("tools should be a list, or its JSON") from None
    return Shaped(fields, has_later_turns)


def _given(mapping: dict[str, Any]) -> dict[str, Any]:
    """Exports fill in the keys that only other rows have, with null or with nothing."""
    return {plain_key(key[:100]): value for key, value in mapping.items() if value not in (None, "", [])}


def _first(given: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in given), None)


def _role(message: object) -> object:
    return message.get("role") if isinstance(message, dict) else None


def _text(value: object, key: str) -> str:
    # The answer to a sum is often saved as a number.
    if type(value) not in (str, int, float):
        raise ValueError(f"{key} should be text")
    return str(value)


def _messages(value: object, key: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"{key} should be a list of messages")
    return [_message(one) if isinstance(one, dict) else one for one in value]


def _message(message: dict[str, Any]) -> dict[str, Any]:
    given = _given(message)
    if "from" in given and "role" not in given:
        given |= {"role": given["from"], "content": given.get("value")}
    if isinstance(role := given.get("role"), str):
        given["role"] = _SHAREGPT_ROLES.get(role.strip().lower(), role.strip().lower())
    if isinstance(calls := given.get("tool_calls"), list):
        given["tool_calls"] = [_call(call, number) for number, call in enumerate(calls)]
    return given


def _call(call: object, number: int) -> object:
    """Data for training has the arguments as an object, and often no id."""
    if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
        return call
    if isinstance(arguments := function.get("arguments"), dict):
        function = function | {"arguments": json.dumps(arguments)}
    # Mistral's templates demand nine letters or digits.
    return call | {"id": call.get("id") or f"call{number:05}", "function": function}


def _first_question(given: dict[str, Any]) -> tuple[list[Any], bool]:
    """MT-Bench's second question is about the model's own first reply, which differs from model to model."""
    turns = given["turns"]
    if not (isinstance(turns, list) and all(isinstance(turn, str) for turn in turns)):
        return _messages(turns, "turns"), False
    return [{"role": "user", "content": turns[0]}], len(turns) > 1


def _instruction(given: dict[str, Any]) -> list[Any]:
    if (key := _first(given, PROMPT_KEYS)) is None:
        keys = ", ".join(repr(key[:40]) for key in list(given)[:8])
        raise ValueError(f"it has no messages, conversations, turns, instruction or prompt{keys and f', only {keys}'}")
    if isinstance(given[key], list):
        return _messages(given[key], key)
    parts = [key, *(other for other in _CONTEXT_KEYS if other in given and other != key)]
    question = {"role": "user", "content": "\n\n".join(_text(given[part], part) for part in parts)}
    return [*_history(given.get("history", [])), question]


def _history(pairs: object) -> list[Any]:
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise ValueError("history should be a list of pairs, each with a prompt and its reply")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _reference(given: dict[str, Any]) -> list[Any]:
    if (key := _first(given, _REFERENCE_KEYS)) is None:
        return []
    value = given[key]
    if isinstance(value, list) and is_message(value[-1]):
        # Data on preferences may repeat the prompt before the chosen reply.
        return _messages(value[-1:] if key == "chosen" else value, key)
    return [{"role": "assistant", "content": _text(value[0] if isinstance(value, list) else value, key)}]
