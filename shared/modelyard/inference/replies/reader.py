"""Takes a model's text apart into reasoning, answer and tool calls, whole or as it is written."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from modelyard.domain.chat.template import ChatTemplate
from modelyard.inference.replies.calls import Call, calls_in_json
from modelyard.inference.replies.marks import REASONING_MARKS, TOOL_MARKS, Field

_HEADERS = ("<|start|>", "<|channel|>")


class Found(NamedTuple):
    kind: Literal["reasoning", "answer", "call_start", "call", "mark"]
    text: str = ""
    call: Call | None = None


@cache
def chat_parsing() -> Any:
    """The import takes over a second and does not load torch. Only models that reason or call tools need it."""
    # Otherwise it warns that torch is not installed.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers.utils import chat_parsing

    return chat_parsing


def _compiled(fields: dict[str, Field]) -> Any:
    # The anchor is required, but is for finding the reply in a prompt, which the parser is never given.
    return chat_parsing().response_templates.load_response_template({"start_anchor_pattern": r"\A", "fields": fields})


@cache
def _reply_template(reasoning_format: str | None, tool_format: str | None) -> Any:
    """It only finds the calls. If it read them too, one malformed call would end the parsing."""
    fields = REASONING_MARKS[reasoning_format].template_fields() if reasoning_format else {}
    return _compiled(
        {"text": {}} | fields | ({"call": TOOL_MARKS[tool_format].template_field()} if tool_format else {})
    )


@cache
def _arguments_template(tool_format: str) -> Any:
    as_call = {"transform": {"function": {"name": "tool", "arguments": "{content}"}}}
    return _compiled({"call": (TOOL_MARKS[tool_format].arguments or {"content": "json"}) | as_call})


class ReplyReader:
    """The text must have its special tokens. A call that cannot be read is given as part of the answer."""

    def __init__(self, template: ChatTemplate, prompt: str, tools: Sequence[dict[str, Any]] = ()) -> None:
        # A format that a later release brought is unknown here.
        reasoning_format = template.reasoning_format if template.reasoning_format in REASONING_MARKS else None
        self._tool_format = template.tool_format if tools and template.tool_format in TOOL_MARKS else None
        self._tools = {tool["function"]["name"]: tool["function"] for tool in tools}
        self.marks = REASONING_MARKS[reasoning_format] if reasoning_format else None
        ending = prompt.rstrip()
        self.starts_in_reasoning = bool(self.marks and ending.endswith(self.marks.opening.strip()))
        # gpt-oss ends its reasoning with the words that open any turn.
        self.may_reason = bool(
            self.marks and (self.marks.before_answer or not ending.endswith(self.marks.closing.strip()))
        )
        self._parser = chat_parsing().ResponseParser(_reply_template(reasoning_format, self._tool_format), prefix="")
        if self.marks and self.starts_in_reasoning:
            self._parser.feed(self.marks.opening)

    def feed(self, text: str, is_last: bool = False) -> Iterator[Found]:
        for event in self._parser.feed(text):
            yield from self._found(event)
        for event in self._parser.finalize()[1] if is_last else ():
            # What is left of a header that the limit on tokens has cut.
            if not (event["field"] == "text" and event.get("text", "").startswith(_HEADERS)):
                yield from self._found(event)

    def _found(self, event: dict[str, Any]) -> Iterator[Found]:
        field, kind = event["field"], event["type"]
        if field == "call" and kind == "region_close":
            calls, rest = self._calls(**event["value"])
            yield from (Found("call", call=call) for call in calls)
            if rest:
                yield Found("answer", rest)
        elif field == "call":
            yield Found("call_start" if kind == "region_open" else "mark")
        elif kind == "region_chunk":
            yield Found("reasoning" if field == "reasoning" else "answer", event["text"])
        elif field != "text":
            yield Found("mark")

    def _calls(self, start: str, body: str, name: str | None = None) -> tuple[list[Call], str]:
        if not self._tool_format:
            return [], body
        if name is None:
            calls, rest = calls_in_json(start + body if start.startswith("{") else body)
            return calls, rest if calls else start + body
        marks = TOOL_MARKS[self._tool_format]
        if not re.fullmatch(marks.body or ".+", body, re.DOTALL):
            return [], start + body
        # The tool's schema says which of the values that were written as text are numbers, lists and so on.
        is_untyped = (marks.arguments or {}).get("content") == "xml-inline"
        tools = [self._tools.get(name, {}) | {"name": "tool"}] if is_untyped else None
        try:
            template = _arguments_template(self._tool_format)
            read = chat_parsing().parse_response(body, template, prefix="", tools=tools)
            return [Call.of(name, read["call"]["function"]["arguments"] if read else {})], ""
        except (ValueError, TypeError, RecursionError):
            # A TypeError comes from a schema that is not valid.
            return [], start + body
