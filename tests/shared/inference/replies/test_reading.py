"""What real chat templates write for a reply is read back as that reply, however the text is divided."""

import json
import subprocess
import sys
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.template import ChatTemplate
from modelyard.inference.replies.formats import detect_formats
from modelyard.inference.replies.reader import ReplyReader
from modelyard.inference.replies.trimming import Trimmer
from modelyard.inference.templates.rendering import render

TYPES = {"city": "string", "zip": "string", "days": "integer", "exact": "boolean", "hours": "array", "near": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": "-"} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Weather.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now", "description": "Time.", "parameters": {"properties": {}}}},
]
ARGUMENTS = {"city": 'Zü {a:1},\n"x"', "zip": "0123", "days": 2, "exact": True, "hours": [1, 2], "near": {"a": "b"}}
ASKED = {"role": "user", "content": "Question"}
FORMATS = {
    "trl--qwen2_5": (None, "hermes", ["<|im_end|>"]),
    "trl--qwen3": ("think", "hermes", ["<|im_end|>"]),
    "trl--qwen3_instruct_2507": (None, "hermes", ["<|im_end|>"]),
    "trl--qwen3_5_think": ("think", "qwen_xml", ["<|im_end|>"]),
    "trl--qwen3_6": ("think", "qwen_xml", ["<|im_end|>"]),
    "trl--nemotron_3_nano": ("think", "qwen_xml", ["<|im_end|>"]),
    "trl--glm4moe": ("think", "glm", ["<|user|>", "<|observation|>"]),
    "trl--llama3_1": (None, "llama3", ["<|eot_id|>", "<|eom_id|>"]),
    "trl--llama3_2": (None, "llama3", ["<|eot_id|>", "<|eom_id|>"]),
    "axolotl--mistral_v2v3": (None, "mistral", ["</s>"]),
    "axolotl--mistral_v3_tekken": (None, "mistral", ["</s>"]),
    "axolotl--gemma4": ("gemma4", "gemma4", ["<turn|>", "<|tool_response>"]),
    "trl--diffusion_gemma": ("gemma4", "gemma4", ["<turn|>", "<|tool_response>"]),
    "trl--gptoss": ("harmony", "harmony", ["<|return|>", "<|call|>"]),
    "trl--lfm2_2_5": ("think", None, ["<|im_end|>"]),
    "trl--deepseekv3": ("think", None, ["<\uff5cend▁of▁sentence\uff5c>"]),
    "trl--gemma3": (None, None, ["<end_of_turn>"]),
    "axolotl--phi_4": (None, None, ["<|im_end|>"]),
}


def read(template, prompt, parts, tools=TOOLS):
    reader = ReplyReader(template, prompt, tools)
    found = [one for part in parts for one in reader.feed(part)] + list(reader.feed("", is_last=True))
    texts = ["".join(one.text for one in found if one.kind == kind).strip() for kind in ("reasoning", "answer")]
    return *texts, [(one.call.name, json.loads(one.call.arguments)) for one in found if one.call]


@pytest.mark.parametrize("name", FORMATS)
def test_a_real_templates_formats_are_detected_and_its_replies_are_read_back(outside_data, name):
    source = (outside_data / "chat-templates" / f"{name}.jinja").read_text()
    variables = {"bos_token": "<s>", "eos_token": "</s>", "enable_thinking": True}
    template = ChatTemplate(source=source, variables=variables)
    formats = detect_formats(lambda conversation, opened: render(template, conversation, generation_prompt=opened))
    assert formats == FORMATS[name]
    template = template.model_copy(update={"reasoning_format": formats[0], "tool_format": formats[1]})

    def check(turn, answer, calls):
        prompt = render(template, Conversation([ASKED], TOOLS))
        whole = render(template, Conversation([ASKED, {"role": "assistant"} | turn], TOOLS), generation_prompt=False)
        assert whole.startswith(prompt)
        text = whole.removeprefix(prompt).rstrip()
        for token in formats.end_tokens:
            text = text.removesuffix(token)
        expected = ("Thought\nmore" if "Thought" in text else "", answer, calls)
        assert read(template, prompt, [text]) == read(template, prompt, text) == expected

    reasoned = {"reasoning_content": "Thought\nmore"}
    # This template leaves reasoning out of a turn that it has opened with <think>.
    if name != "trl--deepseekv3":
        check(reasoned | {"content": "An {answer}\n\n<b>"}, "An {answer}\n\n<b>", [])
    if formats.tool_format:
        calls = [("get_weather", ARGUMENTS), ("now", {})]
        for some in [calls[:1], calls[1:]] + ([] if formats.tool_format in ("llama3", "harmony") else [calls]):
            made = [{"id": "abcdefghi", "type": "function", "function": {"name": n, "arguments": a}} for n, a in some]
            check(reasoned | {"content": "", "tool_calls": made}, "", some)


NOW, NOW_AS_JSON = ("now", {}), '{"name": "now", "arguments": {}}'
HEADER = "<|end|><|start|>assistant<|channel|>"
AS_MODELS_WRITE = [
    ("think", None, "<think>\n", "a\n</think>\n\nb <think> c", ("a", "b <think> c", [])),
    ("think", None, "<think>\n", "cut off", ("cut off", "", [])),
    ("think", None, "<think></think>", "b", ("", "b", [])),
    ("think", "hermes", "", f"<think><tool_call>{NOW_AS_JSON}</think>b", (f"<tool_call>{NOW_AS_JSON}", "b", [])),
    ("mistral", None, "", "[THINK]a[/THINK]b", ("a", "b", [])),
    ("gemma4", None, "", "<|channel>thought\na<channel|>b", ("a", "b", [])),
    ("harmony", None, "", "<|channel|>analysisa<|end|><|start|>final<|message|>b", ("a", "b", [])),
    ("harmony", None, "", f"<|channel|>analysis<|message|>a{HEADER}fin", ("a", "", [])),
    ("harmony", None, "", "<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
    (
        "harmony",
        "harmony",
        "",
        f"<|channel|>commentary<|message|>b{HEADER}commentary to=functions.now <|constrain|>json<|message|>{{}}",
        ("", "b", [NOW]),
    ),
    ("harmony", "harmony", "", "<|channel|>analysis to=functions.now<|message|>{}", ("", "", [NOW])),
    (None, "hermes", "", f"Wait.\n<tool_call>{NOW_AS_JSON}", ("", "Wait.", [NOW])),
    (None, "hermes", "", f"<tool_call>{{oops</tool_call><tool_call>{NOW_AS_JSON}", ("", "<tool_call>{oops", [NOW])),
    (None, "hermes", "", '<tool_call>{"name": "now", "arguments": "{}"}</tool_call>', ("", "", [NOW])),
    (None, "llama3", "", '{"name": "now", "parameters": {}}; {"name": "now", "parameters": {}}', ("", "", [NOW, NOW])),
    (None, "llama3", "", '{"name": "Ada", "age": 36}', ("", '{"name": "Ada", "age": 36}', [])),
    (None, "mistral_args", "", "[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]now[CALL_ID]a1[ARGS]{}", ("", "", [NOW, NOW])),
    ("newer", "newer", "", "<think>a", ("", "<think>a", [])),
]


@pytest.mark.parametrize(("reasoning", "tools", "prompt", "text", "expected"), AS_MODELS_WRITE)
def test_what_models_write_but_templates_do_not_is_read_too(reasoning, tools, prompt, text, expected):
    template = ChatTemplate(source="", reasoning_format=reasoning, tool_format=tools)
    assert read(template, prompt, [text]) == read(template, prompt, text) == expected


@pytest.mark.parametrize(
    ("tools", "text"),
    [
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": NaN}}'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}'),
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}'),
        ("hermes", '<tool_call>{"name": "now", "arguments": ' + "[" * 5000),
        ("qwen_xml", "<tool_call>\n<function=get_weather>\n<parameter=city>\nPar"),
        ("glm", "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Par"),
        ("gemma4", '<|tool_call>call:get_weather{city:<|"|>Par'),
        ("gemma4", "<|tool_call>call:get_wea"),
        ("mistral", '[TOOL_CALLS][{"name": "now", "argu'),
    ],
    ids=lambda value: value[:60],
)
def test_a_call_that_is_malformed_or_cut_off_is_text_and_never_a_call(tools, text):
    assert read(ChatTemplate(source="", tool_format=tools), "", [text]) == ("", text, [])


def test_a_call_to_a_tool_with_an_invalid_schema_is_text():
    tools = [{"function": {"name": "now", "parameters": {"properties": {"a": {"anyOf": 1}}}}}]
    text = "<tool_call><function=now><parameter=a>1</parameter></function>"
    assert read(ChatTemplate(source="", tool_format="qwen_xml"), "", [text], tools) == ("", text, [])


def test_a_template_that_refuses_every_probe_has_no_formats():
    refusing = ChatTemplate(source="{{ raise_exception('no') }}")
    assert detect_formats(lambda conversation, _: render(refusing, conversation)) == (None, None, [])


TEXT = partial(st.text, alphabet="ab \n")


@settings(derandomize=True, deadline=None)
@given(st.lists(TEXT(max_size=5)), st.lists(TEXT(min_size=1, max_size=3), max_size=3))
def test_a_text_is_trimmed_alike_in_parts_and_whole(parts, words):
    text = "".join(parts).lstrip()
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(words)))
    if (end := next(ends, None)) is not None:
        text = text[: end - max(len(word) for word in words if text[:end].endswith(word))]
    trimmer = Trimmer(words)
    assert "".join(map(trimmer.feed, parts)) + trimmer.feed("", is_last=True) == text.rstrip()
    assert trimmer.has_stopped == (end is not None)


@pytest.mark.slow
def test_the_gateway_imports_transformers_only_to_read_a_reply_and_never_torch():
    script = (
        "import sys, modelyard_gateway.service, modelyard.inference.replies.reader as reader;"
        "print('transformers' in sys.modules); reader.chat_parsing(); print('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", "False"]
