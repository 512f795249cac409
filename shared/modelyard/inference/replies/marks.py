"""How each family of models marks its reasoning and its tool calls.

The dictionaries are fields of transformers' response templates. A repository's own response template is never used,
because its regular expressions would run inside the gateway.
"""

import re
from typing import Any, NamedTuple

Field = dict[str, Any]


class ReasoningMarks(NamedTuple):
    opening: str
    closing: str
    before_answer: str = ""
    fields: dict[str, Field] | None = None
    """For a format that is more than one pair of marks at the start of the reply."""

    def template_fields(self) -> dict[str, Field]:
        opening = rf"\A\s{{0,16}}{re.escape(self.opening.strip())}"
        return self.fields or {"reasoning": {"open_pattern": opening, "close": self.closing.strip()}}


class ToolMarks(NamedTuple):
    signature: str
    """Matches a call to the function `probe` as the chat template writes it."""
    start: str
    """Matches the start of a call. It has a group `name` unless the name is in the call's JSON."""
    end: Field
    arguments: Field | None = None
    """How to read arguments that are not JSON."""
    body: str | None = None
    """Matches the text of whole arguments, in a format that would otherwise be read even if it was cut off."""
    opening: str = ""
    """What is written for the model before calls that a grammar enforces."""
    arguments_key: str = "arguments"
    is_parallel: bool = True
    """Whether the template takes more than one call in a turn."""
    end_tokens: tuple[str, ...] = ()
    """Tokens that end a turn with calls, but no other turn."""

    def template_field(self) -> Field:
        found = {"start": "{start}", "body": "{content}"} | ({"name": "{name}"} if "<name>" in self.start else {})
        field = {"open_pattern": f"(?P<start>{self.start})", "content_args": {"strip": False}, "transform": found}
        return field | self.end


def _tags(pattern: str) -> Field:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


_NAME = r"(?P<name>[\w.-]{1,128})"
_ASSISTANT = r"(?:<\|start\|>assistant)?"
_LLAMA_CALL = r'\{\s{0,8}(?:"type": ?"function",\s{0,8})?"name": ?"[\w.-]{1,128}",\s{0,8}"parameters":'

TOOL_MARKS = {
    "hermes": ToolMarks(
        signature=r'<tool_call>\s*\{"name": ?"probe"',
        start="<tool_call>",
        end={"close": "</tool_call>"},
        opening="<tool_call>\n",
    ),
    "qwen_xml": ToolMarks(
        signature=r"<tool_call>\s*<function=probe>",
        start=rf"<tool_call>\s{{0,8}}<function={_NAME}>",
        end={"close": "</tool_call>"},
        arguments=_tags(r"<parameter=(?P<key>[^<>]+)>\n?(?P<value>.*?)\n?(?:</parameter>|</function>\s*\Z|\Z)"),
        body=r".*</function>\s*",
        opening="<tool_call>\n",
    ),
    "glm": ToolMarks(
        signature=r"<tool_call>probe\s*<arg_key>",
        start=rf"<tool_call>{_NAME}(?=[\s<])",
        end={"close": "</tool_call>"},
        arguments=_tags(r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>.*?)(?:</arg_value>|\Z)"),
        body=r".*</arg_value>\s*|\s*",
        end_tokens=("<|observation|>",),
    ),
    "mistral": ToolMarks(
        signature=r'\[TOOL_CALLS\] ?\[\{"name": ?"probe"',
        start=r"\[TOOL_CALLS\]",
        end={},
        opening="[TOOL_CALLS]",
    ),
    "mistral_args": ToolMarks(
        signature=r"\[TOOL_CALLS\]probe(?:\[CALL_ID\]\w+)?\[ARGS\]",
        start=rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w{{1,64}})?\[ARGS\]",
        end={"close_pattern": r"(?=\[TOOL_CALLS\])"},
    ),
    "gemma4": ToolMarks(
        signature=r"<\|tool_call>call:probe\{",
        start=rf"<\|tool_call>call:{_NAME}",
        end={"close": "<tool_call|>"},
        arguments={"content": "json", "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}},
        end_tokens=("<|tool_response>",),
    ),
    "harmony": ToolMarks(
        signature=r"to=functions\.probe\b",
        start=rf"{_ASSISTANT}(?:<\|channel\|>\w{{1,16}})? to=(?:functions\.)?{_NAME}[^\n]{{0,64}}?<\|message\|>",
        end={"close": ["<|call|>", "<|end|>"]},
        is_parallel=False,
        end_tokens=("<|call|>",),
    ),
    # The last, because its calls are bare JSON, which the signatures above may hold too.
    "llama3": ToolMarks(
        signature=r'\{"name": ?"probe", ?"parameters":',
        start=_LLAMA_CALL,
        end={},
        arguments_key="parameters",
        is_parallel=False,
        end_tokens=("<|eom_id|>",),
    ),
}

REASONING_MARKS = {
    "think": ReasoningMarks("<think>\n", "\n</think>\n\n"),
    "mistral": ReasoningMarks("[THINK]", "[/THINK]"),
    "gemma4": ReasoningMarks("<|channel>thought\n", "\n<channel|>"),
    # A reply is a row of messages, each with a header that names its channel.
    "harmony": ReasoningMarks(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        {
            "reasoning": {
                "open_pattern": rf"{_ASSISTANT}<\|channel\|>analysis(?:<\|message\|>|(?=[^< ]))",
                "close": "<|end|>",
            },
            "message": {
                "open_pattern": r"<\|(?:start|channel)\|>(?:(?!to=|analysis).){0,64}?<\|message\|>",
                "close": "<|end|>",
            },
            "call": TOOL_MARKS["harmony"].template_field(),
        },
    ),
}
