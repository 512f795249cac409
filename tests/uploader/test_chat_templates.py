"""A derived formatter renders what the template renders. The templates are model-written, after the usual families."""

import sys

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from modelyard.domain.chat.formatter import PRESETS, parse_template
from modelyard_uploader.inspection.chat_style import style_of
from tests.support.models import CHATML, edit_json

TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>", "<turn>"]
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}


def turns(each, reply, before="", otherwise=""):
    loop = f"{{% for m in messages %}}{each}{{% endfor %}}"
    return f"{before}{loop}{{% if add_generation_prompt %}}{reply}{{% else %}}{otherwise}{{% endif %}}"


DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
WITH_SYSTEM = {
    "ChatML": (CHATML, "<|im_end|>"),
    "a default system turn": (DEFAULT_SYSTEM + CHATML, "<|im_end|>"),
    "a closing EOS": (turns("<|{{m.role}}|>\n{{m.content}}<|end|>\n", "<|assistant|>\n", "", "</s>"), "<|end|>"),
    "no closing token": (turns("<|{{m.role}}|>\n{{m.content}}", "<|assistant|>", "{{bos_token}}"), "<|user|>"),
    "braces": (turns("{{'{'}}{{m.role}}: {{m.content|trim}}{{'}'}}", "{{'{'}}assistant: "), None),
    "parts": (turns("<|{{m.role}}|>{{m.content[0].text}}</s>", "<|assistant|>"), "</s>"),
}
WITHOUT_SYSTEM = {
    "it raises": turns(
        "{% if m.role == 'system' %}{{raise_exception('no')}}{% endif %}<turn>{{m.role}}\n{{m.content}}<|end|>\n",
        "<turn>assistant\n",
        "{{bos_token}}",
    ),
    "it drops it": turns(
        "{% if m.role == 'user' %}[INST] {{m.content}} [/INST]{% elif m.role == 'assistant' %}"
        " {{m.content}}{{eos_token}}{% endif %}",
        "",
        "{{bos_token}}",
    ),
}
CHAT = [("user", "Hi"), ("assistant", "Hello"), ("user", "A {brace}"), ("assistant", "Yes"), ("user", "Bye")]


def derive(source):
    return style_of(source, VARIABLES, {token: number for number, token in enumerate(TOKENS)})


def by_template(source, chat):
    parts = "content[0]" in source
    messages = [{"role": role, "content": [{"text": text}] if parts else text} for role, text in chat]
    return render_jinja_template([messages], chat_template=source, add_generation_prompt=True, **VARIABLES)[0][0]


def by_formatter(style, chat):
    formatter = style.formatter
    templates = {"system": formatter.memory_template, "user": formatter.user_template}
    pieces = [(templates.get(role, formatter.bot_template), text) for role, text in chat]
    pieces.append((formatter.response_template, ""))
    rendered = (text if part.is_placeholder else part.text for one, text in pieces for part in parse_template(one))
    return ("" if chat[0][0] == "system" else style.preamble) + "".join(rendered)


@pytest.mark.parametrize(("source", "end"), WITH_SYSTEM.values(), ids=WITH_SYSTEM)
def test_the_formatter_renders_what_the_template_does(source, end):
    style = derive(source)
    for chat in (CHAT[:1], CHAT, [("system", "A sailor"), *CHAT], CHAT[:1] + CHAT):
        assert by_formatter(style, chat) == by_template(source, chat)
    assert style.end_token == (end and TOKENS.index(end))


@pytest.mark.parametrize("source", WITHOUT_SYSTEM.values(), ids=WITHOUT_SYSTEM)
def test_without_a_system_turn_the_memory_is_a_users_turn(source):
    style = derive(source)
    assert not style.has_system_turn
    assert by_formatter(style, CHAT) == by_template(source, CHAT)
    assert by_formatter(style, [("system", "A sailor"), *CHAT]) == by_template(source, [("user", "A sailor"), *CHAT])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for m in messages %}", "TemplateSyntaxError"),
        ("{{ messages[-1].content }}", "each message once"),
        (turns("{{loop.index}}. {{m.content}}", ""), "its place in the chat"),
        (turns("{{'x' * 9000}}{{m.content}}", ""), "longer than"),
        ("\ud800" + CHATML, "UnicodeEncodeError"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
    ],
)
def test_an_unusable_template_is_explained(source, cause):
    assert cause in derive(source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (..., "it has none"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "more than 2 s"),
        pytest.param(
            "{{ messages[0].role * 10**9 }}",
            "out of memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit"),
        ),
    ],
    ids=["none", "endless", "enormous"],
)
async def test_without_a_usable_template_the_formatter_is_plain(uploader, llama, source, cause):
    edit_json(llama / "tokenizer_config.json", chat_template=source)
    plan = await uploader.plan(uploader.publish(llama))
    assert (plan.formatter, plan.generation_params.stopping_words) == (PRESETS["plain"], ["\n"])
    assert cause in " ".join(plan.notes)


async def test_the_default_among_named_templates_is_used_and_a_choice_wins_over_it(uploader, llama):
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": DEFAULT_SYSTEM + CHATML}]
    edit_json(llama / "tokenizer_config.json", chat_template=named)
    derived = await uploader.upload(uploader.publish(llama), generation_params={"stopping_words": ["\n"]})
    assert (derived.preamble, derived.formatter) == ("<|im_start|>system\nBe kind.<|im_end|>\n", PRESETS["chatml"])
    assert derived.generation_params.stopping_words == ["\n"]
    chosen = await uploader.upload("owner/model", formatter="llama3")
    assert (chosen.preamble, chosen.formatter, chosen.reused) == (None, PRESETS["llama3"], True)
