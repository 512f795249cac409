"""The prompt of a submitted model. tests/e2e/test_prompts.py previews repos, for which an uploader is needed."""

import pytest

from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams
from tests.support import samples

HI = [{"role": "user", "content": "hi"}]
TEMPLATE = ChatTemplate(
    source="{{ mood }} {{ (tools or []) | map(attribute='function.name') | join }}"
    "{% for one in messages %}<|im_start|>{{ one.role }}:{{ one.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}",
    variables={"mood": "calm"},
    tool_format="hermes",
)
OWN = {"chat_template": TEMPLATE, "prompt_format": "chat_template"}


@pytest.fixture
def preview(api):
    def ask(name, messages=HI, **fields):
        return api.ok("POST", "/models/preview", {"submission_id": name, "messages": messages} | fields)

    return ask


async def test_a_preview_needs_no_engine_and_has_the_tokens_that_one_is_sent(api, installation, preview):
    await installation.upload("a", asked={"preset": "api", "chat_template_kwargs": {"mood": "calm"}}, **OWN)
    tools = [{"type": "function", "function": {"name": "look"}}]
    with_tools = await preview("a", tools=tools, chat_template_kwargs={"mood": "glad"})
    assert with_tools["model_input"] == "glad look<|im_start|>user:hi<|im_end|><|im_start|>assistant:"
    before = await preview("a")
    record = await api.ok("GET", "/models/a")
    shown = [record[key] for key in ("status", "prompt_format", "preset", "chat_template_kwargs")]
    assert (shown, record["supports"][0]) == (["pending", "chat_template", "api", {"mood": "calm"}], "tools")

    async with installation.services("deployer"):
        await installation.event("a", ev.Deployed)
        await installation.pass_checks("a")
        await api.ok("POST", "/v1/chat/completions", {"model": "a", "messages": HI})
    assert installation.orders.requests("a")[-1]["prompt"] == before["tokens"]


async def test_a_preview_cuts_or_refuses_a_long_chat_as_the_submission_would(api, installation, preview):
    messages = [{"role": "user", "content": "old " * 100}, {"role": "assistant", "content": "so"}, *HI]
    await installation.upload("whole")
    await installation.upload("cuts", generation_params=GenerationParams(max_input_tokens=60))
    await installation.upload("refuses", generation_params=GenerationParams(max_input_tokens=60, overflow="refuse"))
    whole, cut = await preview("whole", messages), await preview("cuts", messages)
    assert whole["dropped_input_tokens"] == 0
    assert len(whole["tokens"]) - cut["dropped_input_tokens"] == len(cut["tokens"]) <= 60
    asked = {"submission_id": "refuses", "messages": messages}
    assert await api.refused("POST", "/models/preview", asked) == (400, "context_length_exceeded")


async def test_previews_follow_the_roles_and_say_what_is_wrong(api, installation, key_for):
    async def outcome(key=None, **fields):
        status, answer = await api.call("POST", "/models/preview", {"messages": HI} | fields, **key or {})
        return status if status == 200 else (status, answer["error"]["code"])

    await installation.upload("closed", asked={"developer_uid": "owner", "private": True})
    owner, stranger, app = await key_for("owner"), await key_for("stranger"), await key_for("site", "app")
    assert [await outcome(key, submission_id="closed") for key in (owner, app)] == [200, 200]
    for name in ("closed", "absent", "a.*>"):
        assert await outcome(stranger, submission_id=name) == (404, "not_found")
    repo = {"model_repo": "owner/model"}
    assert await outcome(app, submission=repo) == (403, "forbidden")
    assert await outcome(owner, submission=repo | {"hardware": "H100"}) == (403, "forbidden")
    assert await outcome(owner, submission=repo) == (503, "service_unavailable")

    assert await outcome(submission=repo | {"preset": "apps"}) == (422, "invalid_submission")
    assert await outcome(submission=repo, messages=[{"role": "user", "content": "x" * 600_000}]) == (413, "too_large")
    for wrong in ({}, {"submission": repo, "submission_id": "closed"}, {"submission_id": "closed", "tool": [{}]}):
        assert await outcome(**wrong) == (422, "invalid_request")
    for unused in ({"tools": [{"function": {"name": "look"}}]}, {"chat_template_kwargs": {"mood": "calm"}}):
        assert await outcome(submission_id="closed", **unused) == (400, "not_supported")
    await installation.broker.events.append("queued", samples.submitted())
    await installation.broker.events.append("closed", ev.TeardownRequested())
    assert [await outcome(submission_id=name) for name in ("queued", "closed")] == [(409, "not_serving")] * 2
