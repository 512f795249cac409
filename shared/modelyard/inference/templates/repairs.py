"""The changes that make a conversation acceptable to a template that refuses it, the smallest first. Pure."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any, cast

from modelyard.domain.chat.conversation import SYSTEM_ROLES, Turn

_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


def _joined(first: str, second: str) -> str:
    return "\n\n".join(filter(None, (first, second)))


def _short_id(name: str) -> str:
    return name if _SHORT_ID.fullmatch(name) else hashlib.sha256(name.encode(errors="replace")).hexdigest()[:9]


def _shorten_call_ids(messages: list[Turn]) -> list[Turn]:
    """Mistral's templates take only ids of nine letters and digits."""
    repaired = [turn.copy() for turn in messages]
    for turn in repaired:
        if "tool_calls" in turn:
            turn["tool_calls"] = [{**call, "id": _short_id(call["id"])} for call in turn["tool_calls"]]
        if "tool_call_id" in turn:
            turn["tool_call_id"] = _short_id(turn["tool_call_id"])
    return repaired


def _arguments_as_text(messages: list[Turn]) -> list[Turn]:
    """DeepSeek's templates take a call's arguments as OpenAI's clients send them."""
    repaired = [turn.copy() for turn in messages]
    for turn in repaired:
        for at, call in enumerate(calls := list(turn.get("tool_calls", ()))):
            text = cast(Any, json.dumps(call["function"]["arguments"], ensure_ascii=False))
            calls[at] = {**call, "function": {**call["function"], "arguments": text}}
            turn["tool_calls"] = calls
    return repaired


def _split_parallel_calls(messages: list[Turn]) -> list[Turn]:
    """Each call gets a turn of its own, which is followed by its result."""
    repaired: list[Turn] = []
    waiting = deque(messages)
    while waiting:
        turn = waiting.popleft()
        if len(turn.get("tool_calls", ())) < 2:
            repaired.append(turn)
            continue
        results: dict[str | None, list[Turn]] = {}
        while waiting and waiting[0]["role"] == "tool":
            results.setdefault(waiting[0].get("tool_call_id"), []).append(waiting.popleft())
        for call in turn["tool_calls"]:
            repaired += [{**turn, "tool_calls": [call]}, *results.pop(call["id"], [])]
            turn = {"role": "assistant", "content": ""}
        repaired += [result for others in results.values() for result in others]
    return repaired


def _merge_neighbours(messages: list[Turn]) -> list[Turn]:
    repaired: list[Turn] = []
    for turn in messages:
        if repaired and repaired[-1]["role"] == turn["role"] != "tool" and "tool_calls" not in repaired[-1]:
            repaired[-1] = {**repaired[-1], **turn, "content": _joined(repaired[-1]["content"], turn["content"])}
        else:
            repaired.append(turn)
    return repaired


def _system_as_user(messages: list[Turn]) -> list[Turn]:
    """The text stays where it was, as part of the user's turn beside it if there is one."""
    repaired: list[Turn] = []
    is_open = False
    for turn in messages:
        is_system = turn["role"] in SYSTEM_ROLES
        follows_user = bool(repaired) and repaired[-1]["role"] == "user"
        if follows_user and (is_system or (is_open and turn["role"] == "user")):
            repaired[-1] = {**repaired[-1], "content": _joined(repaired[-1]["content"], turn["content"])}
        else:
            repaired.append({"role": "user", "content": turn["content"]} if is_system else turn)
        is_open = is_system
    return repaired


def _late_system_as_user(messages: list[Turn]) -> list[Turn]:
    head = list(takewhile(lambda turn: turn["role"] in SYSTEM_ROLES, messages))
    merged = _merge_neighbours([{**turn, "role": head[0]["role"]} for turn in head])
    return merged + _system_as_user(messages[len(head) :])


def _open_with_user(messages: list[Turn]) -> list[Turn]:
    head = list(takewhile(lambda turn: turn["role"] in SYSTEM_ROLES, messages))
    rest = messages[len(head) :]
    return messages if rest and rest[0]["role"] == "user" else [*head, {"role": "user", "content": ""}, *rest]


def _answer_results(messages: list[Turn]) -> list[Turn]:
    """For a user who speaks before the model has replied to a tool's result."""
    repaired: list[Turn] = []
    for turn in messages:
        if repaired and repaired[-1]["role"] == "tool" and turn["role"] == "user":
            repaired.append({"role": "assistant", "content": ""})
        repaired.append(turn)
    return repaired


def _drop_reasoning_of_calls(messages: list[Turn]) -> list[Turn]:
    """gpt-oss has one place for what the model wrote before a call."""
    repaired = [turn.copy() for turn in messages]
    for turn in repaired:
        if turn["content"] and "tool_calls" in turn:
            turn.pop("reasoning_content", None)
    return repaired


# A repair does not create work for one that comes before it.
_REPAIRS: list[Callable[[list[Turn]], list[Turn]]] = [
    _shorten_call_ids,
    _arguments_as_text,
    _merge_neighbours,
    _late_system_as_user,
    _open_with_user,
    _system_as_user,
    _answer_results,
    _drop_reasoning_of_calls,
    _split_parallel_calls,
]


def attempts(messages: list[Turn]) -> Iterator[list[Turn]]:
    """The messages as they are, then with each repair that changes them, then with each two, and so on."""
    yield messages
    tried, waiting = [messages], deque([(messages, 0)])
    while waiting:
        before, first = waiting.popleft()
        for index in range(first, len(_REPAIRS)):
            if (after := _REPAIRS[index](before)) not in tried:
                yield after
                tried.append(after)
                waiting.append((after, index + 1))
