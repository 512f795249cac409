"""Finds out how a model marks reasoning and tool calls, from what its chat template makes of a few probes."""

import re
from collections.abc import Callable
from typing import NamedTuple

from modelyard.domain.chat.conversation import Conversation, Turn
from modelyard.inference.replies.marks import REASONING_MARKS, TOOL_MARKS

Render = Callable[[Conversation, bool], str]

_QUESTION, _ANSWER, _THOUGHT, _NEXT, _PURPOSE = "ProbeAsks", "ProbeAnswers", "ProbeThinks", "ProbeGoesOn", "ProbeDoes"
_ASKED: Turn = {"role": "user", "content": _QUESTION}
_ANSWERED: Turn = {"role": "assistant", "content": _ANSWER}
_ASKED_AGAIN: Turn = {"role": "user", "content": _NEXT}
_CALLED: Turn = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": {"key": "a"}}}],
}
_KEY = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": _PURPOSE, "parameters": _KEY}}
_TOKEN = re.compile(r"<[^<>\s]{1,64}>|\[[^\[\]\s]{1,64}\]")


class ReplyFormats(NamedTuple):
    reasoning_format: str | None
    tool_format: str | None
    end_tokens: list[str]
    """They are told by their looks, so the caller keeps only those that its tokenizer has as tokens."""


def detect_formats(render: Render) -> ReplyFormats:
    """`render` takes a conversation and whether to open the model's turn. It may raise for any probe."""
    tool_format = _tool_format(render)
    after_calls = TOOL_MARKS[tool_format].end_tokens if tool_format else ()
    return ReplyFormats(_reasoning_format(render), tool_format, [*_end_of_answer(render), *after_calls])


def _rendered(render: Render, conversation: Conversation, generation_prompt: bool = False) -> str:
    try:
        return render(conversation, generation_prompt)
    except Exception:
        # A template can raise anything, and one that refuses a probe does not have that feature.
        return ""


def _after_question(render: Render, conversation: Conversation, generation_prompt: bool = False) -> str:
    """Instructions before the question may name marks that the model does not use."""
    return _rendered(render, conversation, generation_prompt).partition(_QUESTION)[2]


def _reasoning_format(render: Render) -> str | None:
    opened = _after_question(render, Conversation([_ASKED], template_kwargs={"enable_thinking": True}), True)
    closed = _after_question(render, Conversation([_ASKED], template_kwargs={"enable_thinking": False}), True)
    written = _after_question(render, Conversation([_ASKED, {**_ANSWERED, "reasoning_content": _THOUGHT}]))
    for name, marks in REASONING_MARKS.items():
        if any(mark in opened + closed + written for mark in (marks.opening.strip(), marks.before_answer) if mark):
            return name
    # Some templates show their marks only by taking reasoning out of the history.
    for name, marks in REASONING_MARKS.items():
        reasoned: Turn = {"role": "assistant", "content": marks.opening + _THOUGHT + marks.closing + _ANSWER}
        history = _after_question(render, Conversation([_ASKED, reasoned, _ASKED_AGAIN]), True)
        if _ANSWER in history and _THOUGHT not in history:
            return name
    return None


def _tool_format(render: Render) -> str | None:
    if _PURPOSE not in _rendered(render, Conversation([_ASKED], [_TOOL]), True):
        return None
    called = _after_question(render, Conversation([_ASKED, _CALLED], [_TOOL]))
    return next((name for name, marks in TOOL_MARKS.items() if re.search(marks.signature, called)), None)


def _end_of_answer(render: Render) -> list[str]:
    """The first token after the last answer. In a template that has none, the one that opens the user's next turn."""
    for turns in ([_ASKED, _ANSWERED], [_ASKED, _ANSWERED, _ASKED_AGAIN]):
        after = _rendered(render, Conversation(turns)).partition(_ANSWER)[2].partition(_NEXT)[0]
        if token := _TOKEN.search(after):
            return [token[0]]
    return []
