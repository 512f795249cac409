"""A chat template is found where transformers saves it, and one that cannot be used is explained."""

import json

import pytest
from transformers import AutoTokenizer

from modelyard.domain.chat.template import MAX_SOURCE_BYTES
from modelyard_uploader.findings import TokenNames
from modelyard_uploader.inspection.chat_template import chat_of
from modelyard_uploader.sources.access import Access
from modelyard_uploader.sources.checkpoint import locate
from modelyard_uploader.sources.template_files import TemplateSource
from tests.support.models import CHATML, SPECIAL_TOKENS, edit_json

NAMES = TokenNames(special={"eos_token": "<|im_end|>"}, added={token: n for n, token in enumerate(SPECIAL_TOKENS)})
WITH_TOOLS = "{{ tools | tojson }}" + CHATML


def located(folder):
    return locate(Access("admin", None, {}, [], True, None), str(folder))


@pytest.mark.parametrize("as_jinja", [True, False])
def test_named_templates_are_read_as_transformers_saves_them(llama, as_jinja):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = {"rag": "other", "default": "Café\n" + CHATML, "tool_use": WITH_TOOLS}
    tokenizer.save_pretrained(llama, save_jinja_files=as_jinja)
    checkpoint = located(llama)
    assert (checkpoint.template, checkpoint.notes) == (TemplateSource("Café\n" + CHATML, WITH_TOOLS), ())
    assert b"chat_template" not in b"".join(checkpoint.documents["tokenizer_config.json"].chunks())


def test_a_jinja_file_wins_over_the_settings_and_those_over_a_processors_file(llama):
    (llama / "chat_template.json").write_text(json.dumps({"chat_template": "processor"}))
    (llama / "chat_template.jinja").write_bytes("one\r\ntwo".encode("utf-16"))
    assert located(llama).template.default == "one\ntwo"
    (llama / "chat_template.jinja").unlink()
    assert located(llama).template.default == CHATML
    edit_json(llama / "tokenizer_config.json", chat_template=None)
    assert located(llama).template.default == "processor"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ([{"name": "rag", "template": CHATML}], "named rag, but none named `default`"),
        (["a", "b"], "tokenizer_config.json is not a string"),
        (" \n", "tokenizer_config.json is empty"),
    ],
)
def test_a_template_that_cannot_be_read_is_not_taken_for_none(llama, template, cause):
    edit_json(llama / "tokenizer_config.json", chat_template=template)
    assert cause in located(llama).template


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for m in messages %}", "TemplateSyntaxError"),
        ("{{ messages[0].content }}", "leaves the newest message out"),
        ("\ud800" + CHATML, "not valid Unicode"),
        ("{{ 'x' * 70000 }}" + CHATML, "renders more than 65536 bytes"),
        ("{#" + "x" * MAX_SOURCE_BYTES + "#}" + CHATML, f"the limit is {MAX_SOURCE_BYTES}"),
        ("{#" + "\1" * 100_000 + "#}" + CHATML, "as JSON"),
    ],
    ids=["syntax", "no message", "surrogate", "long prompt", "long source", "long as JSON"],
)
def test_a_template_that_cannot_be_served_is_explained(source, cause):
    chat = chat_of(TemplateSource(source), NAMES, {}, "chat")
    assert (chat.template, cause in chat.unusable_because) == (None, True)


@pytest.mark.parametrize("tool_use", ["{% if %}", ""])
def test_a_template_is_served_even_if_no_formatter_can_say_the_same(tool_use):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content[0].text }}{{ eos_token }}{% endfor %}"
    chat = chat_of(TemplateSource(numbered, tool_use), NAMES, {}, "chat")
    assert (chat.style, chat.template.content_as_parts, chat.template.end_tokens) == (None, True, [2])
    assert "`tool_use` cannot be used" in chat.notes[0]
