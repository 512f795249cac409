"""A chat from bytes: a list of OpenAI's messages, or a request that has them."""

import json
from typing import Any, NamedTuple

from modelyard.errors import SubmissionError
from modelyard.parsing.text import decode, unfenced

MAX_BYTES = 2**20
CHAT_FIELDS = ("messages", "tools", "chat_template_kwargs")
_HINT = 'Write JSON such as {"messages": [{"role": "user", "content": "Hello"}]}.'


class ChatFile(NamedTuple):
    fields: dict[str, Any]
    """Those that decide the prompt. The gateway validates them."""
    ignored: list[str]
    """The other keys, such as a saved request's `model` and `temperature`."""


def read_chat(data: bytes) -> ChatFile:
    try:
        document = json.loads(unfenced(decode(data)), object_pairs_hook=unique_keys)
        json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
    except json.JSONDecodeError as error:
        raise _unreadable(f"it is not JSON. {error.msg} at line {error.lineno}, column {error.colno}") from None
    except UnicodeEncodeError:
        raise _unreadable("it holds half of a surrogate pair, which is no character") from None
    except RecursionError:
        raise _unreadable("it is nested too deeply") from None
    except ValueError as error:
        raise _unreadable(str(error)) from None
    if isinstance(document, list):
        document = {"messages": document}
    if not (isinstance(document, dict) and document.get("messages")):
        raise _unreadable("it has no messages")
    fields = {key: document[key] for key in CHAT_FIELDS if document.get(key) is not None}
    return ChatFile(fields, [key for key in document if key not in CHAT_FIELDS])


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key[:80]!r} is given twice")
        mapping[key] = value
    return mapping


def _unreadable(cause: str) -> SubmissionError:
    return SubmissionError("unreadable_chat", f"Cannot read the chat: {cause}.", _HINT)
