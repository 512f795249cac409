"""A prompt that is filled in from a trace has to be the one that the template would write."""

import json
from unittest.mock import patch

import pytest

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.template import ChatTemplate
from modelyard.inference.templates import renderers
from modelyard.inference.templates.rendering import render, variables_to_try
from modelyard.inference.templates.skeleton import Skeleton
from modelyard.inference.templates.tracing import trace
from tests.shared.inference.templates.samples import LENIENT, prompt_of, read_back, turns

TEXTS = ["one", "One two", "/off", "a/off b", "/of", " edge\n", "", " ", "12", "x" * 30, 'é"<']
TRACED = [
    "'[' + text + ']'",
    "'[' ~ text ~ 1",
    "text | trim",
    "(' ' ~ text ~ ' \n') | trim",
    "(' [ ' + text).strip()",
    "text | string",
    "text or 'none'",
    "text | default('none', true)",
    "'/off' in text",
    "text.startswith('/off')",
    "text.endswith('b')",
    "text == 'one'",
    "text != ''",
    "text == none",
    "text in ['one', 'two']",
    "text.split('/off')[-1]",
    "text.replace('/off', '')",
    "text is string and text is iterable and text is sequence",
    "text is mapping or text is number",
    "wrapped(text) | trim",
]
UNTRACED = [
    "'/off' in text + 'f'",
    "'/off' in wrapped(text)",
    "text in 'one two'",
    "text == messages[0].content",
    "text | length > 9",
    "text[:4]",
    "text[0]",
    "text | int",
    "text | float",
    "text | upper",
    "text.lower()",
    "text is lower",
    "text | tojson",
    "text | list",
    "text | e",
    "('' | safe) + text",
    "text | trim('o')",
    "text.split()",
    "text | wordcount",
    "text | truncate(9)",
    "[text]",
    "[text, text] | join",
    "'%s' % text",
    "'{}'.format(text)",
    "{'one': 1}.get(text)",
    "text < 'p'",
    "strftime_now('%Y')",
]


def template_with(expression):
    macro = "{% macro wrapped(text) %} {{ text }}f{% endmacro %}"
    return ChatTemplate(source=f"{macro}{{% set text = messages[-1].content %}}<{{{{ {expression} }}}}>")


def traced(template):
    try:
        return trace(template.source, next(variables_to_try(template, Conversation(turns("s:1", "u:2")), True)))
    except Exception:
        return None


@pytest.mark.parametrize("expression", TRACED)
def test_a_skeleton_gives_what_the_template_would_or_nothing(expression):
    template = template_with(expression)
    skeleton = Skeleton.parse(json.dumps(traced(template)), 2)
    filled = {text: skeleton.filled(["Hi", text]) for text in TEXTS}
    assert filled["12"]
    for text, prompt in filled.items():
        assert prompt in (None, render(template, Conversation(turns("s:Hi", f"u:{text}")))), text


@pytest.mark.parametrize("expression", UNTRACED)
def test_any_other_use_of_a_text_gives_no_skeleton(expression):
    assert render(template_with(expression), Conversation(turns("s:Hi", "u:one")))
    assert traced(template_with(expression)) is None


@pytest.mark.parametrize("parts", ["[0, 0, 0]", "[1]", "[-1]", "[null]"])
def test_a_trace_that_multiplies_a_text_or_is_malformed_is_not_used(parts):
    trace = '{"parts": %s, "absent": [], "is_stripped": false}'
    assert Skeleton.parse(trace % "[0, 0]", 1) and not Skeleton.parse(trace % parts, 1)


async def test_chats_with_the_same_roles_take_no_process_after_the_first(prompter):
    await prompt_of(prompter, LENIENT, turns("s:1", "u:2"))
    with patch.object(renderers._Process, "run", side_effect=AssertionError):
        assert read_back((await prompt_of(prompter, LENIENT, turns("s:3", "u:4"))).text) == ["s:3", "u:4"]
    noted = [Conversation(turns("s:3", "u:4"), [], {"note": note}) for note in "AB"]
    assert [(await prompt_of(prompter, LENIENT, chat)).text[:6] for chat in noted] == ["<bos>A", "<bos>B"]
