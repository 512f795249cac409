"""The form that submits and resubmits, as a browser without scripts sends it. tests/e2e/test_pages.py has scripts."""

import html
import re
from html.parser import HTMLParser

import hypothesis
import pytest
from hypothesis import strategies as st

from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.parsing.submissions import merged, validate
from modelyard_gateway.web.form.pasting import with_pasted
from modelyard_gateway.web.form.texts import read_words, words_text
from modelyard_gateway.web.form.values import DEFAULTS, FormError, changes_of, request_of, values_of
from tests.gateway.test_pages import new_key, signed_in

MODEL = {"model_repo": "a/b"}
EVERYTHING = {
    "revision": "0123456",
    "model_name": "null",
    "tags": {"lr": "2e-3", "note": 'a="b" \\n', "best": ""},
    "private": True,
    "quantization_mode": "w8a8",
    "formatter": PRESETS["gemma"].model_dump() | {"memory_template": "\\n\n\x00{memory}\r\t "},
    "chat_template_kwargs": {"think": False, "mood": "calm"},
    "generation_params": {"max_input_tokens": 1024, "best_of": 8, "stopping_words": ["\n", " é", "[INST]"]},
    "reward_formatter": {"bot_template": "{message}", "user_template": "#{message}"},
    "replicas": 2,
    "dedicated": True,
    "engine_args": ["--seed", "1"],
}
# As an uploader leaves a model that reasons, and whose own template is in use.
OWN = {
    "formatter": PRESETS["chatml"],
    "chat_template": ChatTemplate(source="{{ messages }}"),
    "prompt_format": "chat_template",
    "generation_params": GenerationParams(stopping_words=[], max_output_tokens=2048),
}


class Inputs(HTMLParser):
    """What a browser would send of a page's inputs."""

    def __init__(self, page):
        super().__init__()
        self.values, self._open = {}, None
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        if tag == "input" and (attrs.get("type") != "checkbox" or "checked" in attrs):
            self.values[attrs["name"]] = attrs.get("value", "on")
        elif tag in ("select", "textarea"):
            self._open = tag, attrs["name"]
        elif tag == "option" and ("selected" in attrs or self._open[1] not in self.values):
            self.values[self._open[1]] = attrs["value"]

    def handle_data(self, data):
        if self._open and self._open[0] == "textarea":
            self.values[self._open[1]] = data.replace("\n", "\r\n")

    def handle_endtag(self, tag):
        self._open = None if tag in ("select", "textarea") else self._open


@pytest.fixture
async def browser(api):
    async with signed_in(api) as browser:
        yield browser


@pytest.fixture
def send(browser, installation):
    """Fills in a form in steps, each of which is sent. Gives what was submitted, or else the problems that it shows."""

    async def send(path, *steps):
        await browser.call("GET", path)
        for typed in steps or [{}]:
            status = await browser.post(path, **Inputs(browser.text).values | typed)
        if status != 303:
            return dict(re.findall(r'id="(\w+)-problem"[^>]*>([^<]+)', html.unescape(browser.text)))
        state = await installation.broker.events.state(browser.headers["Location"].rpartition("/")[2])
        return {name: value for name, value in state.require(ev.Submitted).as_given().items() if value != {}}

    return send


def paste(text):
    return {"pasted": text, "action": "paste"}


async def test_an_untouched_form_resubmits_the_same_and_one_edit_makes_one_change(installation, send):
    asked = dict(EVERYTHING)
    await installation.upload("a", replicas=asked.pop("replicas"), asked=asked)
    await installation.upload("own", **OWN)
    same = {"model_repo": "owner/model"} | EVERYTHING
    assert await send("/ui/models/a/resubmit") == same
    assert await send("/ui/models/own/resubmit") == {"model_repo": "owner/model", "replicas": 1}
    edits = {
        "tags": ("lr=1\r\n", {"lr": "1"}),
        "chat_template_kwargs": ("{think: true}", {"think": True}),
        "reward_formatter": ('{"bot_template": "{message}"}', {"bot_template": "{message}"}),
    }
    for name, (typed, stored) in edits.items():
        assert await send("/ui/models/a/resubmit", {name: typed}) == same | {name: stored}
        assert await send("/ui/models/a/resubmit", {name: ""}) == {key: same[key] for key in same if key != name}


async def test_one_edited_template_keeps_the_others_and_the_defaults_that_came_with_them(api, installation, send):
    await installation.upload("a", **OWN)
    expected = {
        "model_repo": "owner/model",
        "formatter": PRESETS["chatml"].model_dump() | {"response_template": "Sure\n"},
        "generation_params": {"stopping_words": [], "max_output_tokens": 2048},
        "replicas": 1,
    }
    typed, changes = {"response_template": "Sure\\n"}, {"formatter": {"response_template": "Sure\n"}}
    assert await send("/ui/models/a/resubmit", typed) == expected
    assert await send("/ui/models/a/resubmit", typed | {"formatter": "custom"}) == expected
    assert await send("/ui/models/a/resubmit", paste(str(changes)), {}) == expected
    again = await api.ok("POST", "/models/a/resubmit", changes)
    assert (await installation.broker.events.state(again["submission_id"])).require(ev.Submitted).as_given() == expected
    # Another formatter has its own defaults.
    other = await send("/ui/models/a/resubmit", {"formatter": "gemma"})
    assert (other["formatter"], other.get("generation_params")) == ("gemma", None)


async def test_pasting_changes_only_what_the_text_names(installation, send):
    asked = {"private": True, "tags": {"lr": "1", "seed": "7"}, "generation_params": {"top_k": 5, "best_of": 2}}
    await installation.upload("a", asked=asked)
    same = {"model_repo": "owner/model", "replicas": 1} | asked
    pastes = {
        "model_repo: acme/tiny-2": {"model_repo": "acme/tiny-2"},
        "generation_params: {top_k: null, top_p: 0.5}": {"generation_params": {"best_of": 2, "top_p": 0.5}},
        "tags: {lr: 2e-3}\ndedicated: Yes": {"tags": {"lr": "2e-3", "seed": "7"}, "dedicated": True},
    }
    for text, changes in pastes.items():
        assert await send("/ui/models/a/resubmit", paste(text), {}) == same | changes
    assert "'revision'" in (await send("/ui/models/a/resubmit", paste("revison: v2")))["pasted"]


async def test_what_a_developer_pastes_into_an_admins_field_is_refused_and_not_dropped(api):
    async with signed_in(api, (await new_key(api, "dev"))["key"]) as browser:
        await browser.post("/ui/submit", **paste("model_repo: a/b\nhardware: H100"))
        assert await browser.post("/ui/submit", **Inputs(browser.text).values) == 200
        assert "set hardware" in browser.text


async def test_the_text_of_every_field_can_be_pasted(installation, browser, send):
    asked = {name: value for name, value in EVERYTHING.items() if name != "replicas"}
    found = {name: getattr(validate(MODEL | asked), name) for name in ("formatter", "generation_params")}
    await installation.upload("a", asked=asked, **found)
    await installation.upload("own", **OWN)

    async def copy_of(name):
        await browser.call("GET", f"/ui/models/{name}")
        text = html.unescape(re.search('id="every-field">(.*?)</pre>', browser.text, re.DOTALL)[1])
        return validate(await send("/ui/submit", {"formatter": "gemma"} | paste(f"Every field\r\n{text}"), {}))

    assert (await copy_of("a")).model_dump() == validate({"model_repo": "owner/model"} | asked).model_dump()
    own = await copy_of("own")
    assert (own.formatter, own.model_name, own.generation_params.stopping_words) == ("auto", None, [])


async def test_the_very_commit_is_resubmitted_and_overrides_nothing_that_was_typed(installation, browser, send):
    await installation.upload("a")
    path, ticked = "/ui/models/a/resubmit", {"same_revision": "on"}
    assert (await send(path, ticked))["revision"] == "c" * 40
    assert (await send(path, {"revision": "v2"}))["revision"] == "v2"
    for name, typed in (("revision", "v2"), ("model_repo", "other/model"), ("base_revision", "v2")):
        assert "is ticked too" in (await send(path, ticked | {name: typed}))[name]

    # A folder's stored weights are inspected without the folder, and so without an uploader.
    await installation.upload("local", asked={"model_repo": "/runs/gone"}, commit=None)
    for scorer, verdict in (("", "It would use the stored weights"), ("nobody", "scorer_not_found")):
        await send("/ui/models/local/resubmit", ticked | {"action": "inspect", "reward_model": scorer})
        assert verdict in browser.text


async def test_a_form_that_is_sent_twice_submits_once_unless_it_was_edited(api, browser):
    for name in ("first", "first", "second"):
        assert await browser.post("/ui/submit", once="1", model_name=name, **MODEL) == 303
    assert list(await api.ok("GET", "/models/")) == ["a-b_v2", "a-b_v1"]


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("[INST]", ["[INST]"]),
        ('"\\n"', ["\n"]),
        ("{user_name}:", ["{user_name}:"]),
        ('\\n\\n\r\n\r\n You:\r\n"\r\nno #1', ["\n\n", " You:", '"', "no #1"]),
    ],
)
def test_a_stopping_word_is_stored_as_it_was_typed(typed, words):
    assert request_of(DEFAULTS | MODEL | {"stopping_words": typed}).generation_params.stopping_words == words


@hypothesis.settings(max_examples=50)
@hypothesis.given(st.lists(st.text("\\\"'[], \n\r\t\x00nx0é\u2028\xa0", min_size=1)))
def test_any_stopping_words_come_back_from_their_rows(words):
    assert read_words(words_text(words)) == words


def test_no_stopping_words_is_a_choice_and_a_list_that_cannot_be_read_says_why():
    assert request_of(DEFAULTS | MODEL).as_given() == MODEL
    assert request_of(DEFAULTS | MODEL | {"stopping": "listed"}).generation_params.stopping_words == []
    for name, typed, cause in (
        ("stopping_words", '["\\n", "You:"]', "a row of its own"),
        ("tags", "a=1\na=2", "twice"),
    ):
        with pytest.raises(FormError) as caught:
            request_of(DEFAULTS | MODEL | {name: typed})
        assert cause in caught.value.problems[name]


def test_a_typed_default_is_a_choice_and_an_emptied_form_leaves_none():
    asked = validate(MODEL | EVERYTHING | {"preset": "api"})
    assert request_of(values_of(asked)).as_given() == asked.as_given()
    emptied = merged(asked.as_given(), changes_of(request_of(DEFAULTS | MODEL)))
    assert validate(emptied).model_dump() == validate(MODEL).model_dump()


def test_the_form_takes_the_evaluation_that_a_promotion_requires():
    values = with_pasted(
        DEFAULTS | MODEL | {"alias": "prod", "pasted": "evaluate: {dataset: support, require: better}"}
    )
    assert request_of(values).as_given()["evaluate"] == {"dataset": "support", "require": "better"}
