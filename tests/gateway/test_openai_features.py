"""Reasoning, tools, JSON and limits through the openai package, with an engine that writes what each test says."""

import json

import openai
import pytest
from tokenizers import Tokenizer

from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.submissions.submission import GenerationParams
from tests.support.installation import KEY
from tests.support.models import CHATML

# The openai package calls text completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
HI = [{"role": "user", "content": "hi"}]
PLACE = {"type": "object", "properties": {"city": {"$ref": "#/$defs/name"}}, "$defs": {"name": {"type": "string"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PLACE}}
TOOLS = [WEATHER, {"type": "function", "function": {"name": "now"}}]
CALLS = ['{"name": "weather", "arguments": {"city": "Zürich"}}', '{"name": "now", "arguments": {}}']
MADE = [("weather", {"city": "Zürich"}), ("now", {})]
THOUGHT = "<think>\nfirst\nsecond\n</think>\n\n"
NO_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
TEMPLATE = ChatTemplate(
    source="{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + CHATML + NO_THINKING,
    end_tokens=[2],
    reasoning_format="think",
    tool_format="hermes",
)


class Model:
    def __init__(self, client, installation):
        self.client, self.installation = client, installation
        self.tokenizer = Tokenizer.from_str(installation.tokenizer.decode())

    async def serve(self, name, **params):
        fields = {"generation_params": GenerationParams(**{"best_of": 2, "max_output_tokens": 300} | params)}
        async with self.installation.services("deployer"):
            await self.installation.serve(name, prompt_format="chat_template", chat_template=TEMPLATE, **fields)

    def writes(self, free, grammar=""):
        def tokens(text):
            found = self.tokenizer.encode(text)
            ends = [end for _, end in found.offsets]
            return [*zip(found.ids, map(lambda a, b: text[a:b], [0, *ends], ends), strict=True), (2, "")]

        self.installation.orders.give("a", "write", json.dumps({"free": tokens(free), "grammar": tokens(grammar)}))

    def sent(self, back=1, name="a"):
        request = self.installation.orders.requests(name)[-back]
        grammar = request.get("structured_outputs", {}).get("grammar")
        schema = grammar and json.loads(grammar.partition("%json ")[2])
        return request | {"text": self.tokenizer.decode(request["prompt"], skip_special_tokens=False), "schema": schema}

    async def reply(self, **options):
        """Asks for the best of two and for a stream, which have to agree."""
        asked, seen = {"model": "a", "messages": HI} | options, []
        whole = await self.client.chat.completions.create(**asked)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        async for chunk in await self.client.chat.completions.create(**asked, stream=True, temperature=0):
            state.handle_chunk(chunk)
        for [choice] in (whole.choices, state.current_completion_snapshot.choices):
            message = choice.message
            calls = [(one.function.name, json.loads(one.function.arguments)) for one in message.tool_calls or []]
            assert len({one.id for one in message.tool_calls or []}) == len(calls)
            tokens = choice.logprobs and "".join(one.token for one in choice.logprobs.content)
            reasoning = getattr(message, "reasoning_content", None)
            seen.append((reasoning, message.content or "", calls, choice.finish_reason, *([tokens] if tokens else [])))
        assert seen[0] == seen[1]
        return seen[0]


@pytest.fixture
async def model(api, installation):
    url = f"http://127.0.0.1:{installation.settings.port}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
        yield Model(client, installation)


async def test_reasoning_is_apart_and_stopping_words_grammars_and_scorers_get_only_the_answer(api, model, installation):
    async with installation.services("deployer"):
        await installation.serve("judge", kind="scorer")
        fields = {"chat_template": TEMPLATE, "generation_params": GenerationParams(best_of=2)}
        await installation.serve("a", asked={"reward_model": "judge"}, prompt_format="chat_template", **fields)
    model.writes(THOUGHT + "the <|im_start|>answer\nand more", '{"city": "Bern"}')
    reply = await api.ok("POST", "/models/a/chat", {"chat_history": [{"sender": "user", "message": "hi"}]})
    assert (reply["reasoning_content"], reply["model_output"]) == ("first\nsecond", "the answer")
    assert [one["text"] for one in reply["candidates"]] == ["the answer"] * 2
    [scored] = installation.orders.requests("judge")[-1]["input"]
    assert model.tokenizer.decode(scored).endswith("User: hi\nBot: the answer\n")
    assert await model.reply(stop=["s", "second"]) == ("first\nsecond", "the an", [], "stop")
    assert (model.sent()["stop"], model.sent()["skip_special_tokens"]) == ([], False)
    assert await model.reply(max_tokens=len(model.tokenizer.encode("<think>\nfirst"))) == ("first", "", [], "length")

    model.writes(THOUGHT + "the answer", '{"city": "Bern"}')
    assert await model.reply(logprobs=True) == ("first\nsecond", "the answer", [], "stop", "the answer")
    as_json = {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}}
    assert await model.reply(**as_json) == ("first\nsecond", '{"city": "Bern"}', [], "stop")
    free, bound = model.sent(2), model.sent()
    assert (free["schema"], bound["schema"]["$defs"], bound["text"]) == (None, PLACE["$defs"], free["text"] + THOUGHT)
    assert len(bound["prompt"]) + bound["max_tokens"] == len(free["prompt"]) + free["max_tokens"]

    before = len(installation.orders.requests("a"))
    unthinking = {"chat_template_kwargs": {"enable_thinking": False}, "best_of": 1}
    assert await model.reply(**as_json, extra_body=unthinking) == (None, '{"city": "Bern"}', [], "stop")
    assert len(installation.orders.requests("a")) == before + 2


async def test_tools_are_called_freely_or_under_a_grammar(model):
    await model.serve("a")
    written = THOUGHT + "Wait.\n" + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in CALLS)
    model.writes(written, f"[{', '.join(CALLS)}]")
    assert await model.reply(tools=TOOLS) == ("first\nsecond", "Wait.", MADE, "tool_calls")
    assert model.sent()["text"].startswith("weather now <|im_start|>") and not model.sent()["schema"]
    assert await model.reply(tools=TOOLS, parallel_tool_calls=False) == (
        "first\nsecond",
        "Wait.",
        MADE[:1],
        "tool_calls",
    )
    assert await model.reply(tools=TOOLS, tool_choice="none") == ("first\nsecond", "Wait.", [], "stop")
    assert model.sent()["text"].startswith("<|im_start|>")

    assert await model.reply(tools=TOOLS, tool_choice="required") == ("first\nsecond", "", MADE, "tool_calls")
    assert model.sent()["text"].endswith(THOUGHT + "<tool_call>\n")
    assert [one["properties"]["name"]["const"] for one in model.sent()["schema"]["items"]["anyOf"]] == [
        "weather",
        "now",
    ]
    strict = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}, TOOLS[1]]
    assert await model.reply(tools=strict) == ("first\nsecond", "Wait.", MADE, "tool_calls")
    assert model.sent()["schema"] and model.sent()["text"].endswith("Wait.\n<tool_call>\n")

    model.writes("No thanks.", CALLS[1])
    named = {"type": "function", "function": {"name": "now"}}
    assert await model.reply(tools=TOOLS, tool_choice=named) == (None, "", MADE[1:], "tool_calls")
    assert [one["properties"]["name"]["const"] for one in model.sent()["schema"]["anyOf"]] == ["now"]
    assert await model.reply(tools=TOOLS, tool_choice=named, max_tokens=4) == (None, "", [], "length")

    either = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert await model.reply(**either) == (None, CALLS[1], [], "stop")
    model.writes(f"<tool_call>{CALLS[1]}</tool_call>")
    assert await model.reply(**either) == (None, "", MADE[1:], "tool_calls")


async def test_what_is_cut_is_reported_or_refused(api, model):
    await model.serve("a", max_input_tokens=100, max_output_tokens=100, max_context_tokens=100)
    model.writes("word " * 100)
    create, long = model.client.chat.completions.create, [{"role": "user", "content": "ships " * 300}]
    for messages, max_tokens, is_cut in ((HI, 10, False), (long, 90, True)):
        whole = await create(model="a", messages=messages, max_tokens=max_tokens)
        assert model.sent()["max_tokens"] == min(max_tokens, 100 - len(model.sent()["prompt"]))
        chunks = await create(model="a", messages=messages, max_tokens=max_tokens, stream=True, temperature=0)
        for one in [whole, *[chunk async for chunk in chunks]]:
            assert (one.dropped_input_tokens > 200, one.output_limit_lowered) == (is_cut, is_cut)
    reply = await api.ok("POST", "/models/a/chat", {"chat_history": [{"sender": "user", "message": "ships " * 300}]})
    assert (reply["dropped_input_tokens"], reply["output_limit_lowered"]) == (whole.dropped_input_tokens, True)
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as refused:
            await create(model="a", messages=long, stream=stream, extra_body={"overflow": "refuse"})
        assert (refused.value.code, refused.value.type) == ("context_length_exceeded", "invalid_request_error")

    tokens = list(range(3, 153))
    answer = await model.client.completions.create(model="a", prompt=tokens, max_tokens=50)
    assert (model.sent()["prompt"], model.sent()["max_tokens"]) == (tokens[-75:], 25)
    assert (answer.dropped_input_tokens, answer.output_limit_lowered) == (75, True)
    with pytest.raises(openai.BadRequestError, match="150 tokens, and 99 fit"):
        await model.client.completions.create(model="a", prompt=tokens, echo=True)


async def test_a_text_is_continued_as_it_is(api, model):
    await model.serve("a")
    model.writes(" the ships\nand é")
    create, prompt = model.client.completions.create, "<|im_start|>I think about"
    # What SillyTavern adds for a vLLM server when its user has changed nothing.
    neutral = {"ignore_eos": False, "min_tokens": 0, "spaces_between_special_tokens": True, "length_penalty": 1}
    extra = neutral | {"early_stopping": False, "top_k": 0, "min_p": 0.1, "guided_grammar": "", "guided_json": {}}
    answer = await create(model="a", prompt=prompt, stop=["<|im_end|>"], logit_bias={"5": -100}, extra_body=extra)
    assert [one.text for one in answer.choices] == [" the ships\nand é"]
    sent = [model.sent()[key] for key in ("prompt", "n", "stop", "stop_token_ids", "logit_bias", "min_p")]
    assert sent == [model.tokenizer.encode(prompt).ids, 1, ["<|im_end|>"], [2], {"5": -100}, 0.1]
    parts = [chunk.choices[0].text async for chunk in await create(model="a", prompt=prompt, stream=True)]
    assert len(parts) > 3 and "".join(parts) == answer.choices[0].text

    texts = ["Zürich and the ships", "I think"]
    batch = [model.tokenizer.encode(text).ids for text in texts]
    for prompts in (texts, batch):
        answer = await create(model="a", prompt=prompts, echo=True, logprobs=1, max_tokens=1, n=2)
        expected = [(0, texts[0] + " the"), (1, texts[0] + " the"), (2, "I think the"), (3, "I think the")]
        assert [(one.index, one.text) for one in answer.choices] == expected
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (sum(map(len, batch)), 4)
        first = answer.choices[0]
        assert first.logprobs.token_logprobs == [None, *[-2] * (len(batch[0]) - 1), -1]
        assert first.logprobs.top_logprobs[-1] == {model.tokenizer.decode([40]): -0.5, " the": -1}
        for token, offset in zip(first.logprobs.tokens, first.logprobs.text_offset, strict=True):
            assert token == "\ufffd" or first.text.startswith(token, offset)
    [read] = (await create(model="a", prompt="I think", echo=True, logprobs=0, max_tokens=0)).choices
    assert (read.text, len(read.logprobs.tokens)) == ("I think", len(batch[1]))

    for fields, named in (
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [5, 10**6]}, "1000000"),
        ({"prompt": [5, "a"]}, "list of token ids"),
        ({"prompt": [[5, -1]]}, "list of token ids"),
        ({"prompt": ["a"] * 257}, "limit is 256"),
        ({"prompt": ["a"] * 256, "logprobs": 20}, "log-probabilities"),
        ({"max_tokens": 0}, "only with echo"),
        ({"n": 3}, "best_of"),
    ):
        status, answer = await api.call("POST", "/v1/completions", {"model": "a", "prompt": "a"} | fields)
        assert status == 422 and named in answer["error"]["message"], answer


async def test_what_cannot_be_done_is_refused_by_name_and_what_asks_for_nothing_is_taken(api, model, installation):
    async with installation.services("deployer"):
        await installation.serve("a")
    model.writes("one two", "{}")
    harmless = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "service_tier": "auto", "audio": None}
    options = {"logit_bias": {"5": 1.5}, "logprobs": True, "top_logprobs": 1, "extra_body": harmless}
    assert await model.reply(**options) == (None, "one two", [], "stop", "one two")
    assert [model.sent()[key] for key in ("logit_bias", "logprobs", "stop")] == [{"5": 1.5}, 1, ["\n"]]
    [choice] = (await model.client.chat.completions.create(model="a", messages=HI, **options)).choices
    first = choice.logprobs.content[0]
    assert (bytes(first.bytes).decode(), [one.logprob for one in first.top_logprobs]) == (first.token, [-0.5])
    assert await model.reply(response_format={"type": "json_object"}) == (None, "{}", [], "stop")
    assert (model.sent()["schema"]["type"], model.sent()["stop"]) == ("object", [])

    result = {"role": "tool", "content": "1", "tool_call_id": "a"}
    for fields, param, message in (
        ({"functions": [{"name": "a"}]}, "functions", "functions is not supported."),
        ({"modalities": ["audio"]}, "modalities", "modalities is not supported."),
        ({"tools": TOOLS}, "tools", "tools is not supported by this model."),
        ({"messages": [*HI, result]}, "tools", "tools is not supported by this model."),
        ({"reasoning_effort": "low"}, "reasoning_effort", "reasoning_effort is not supported by this model."),
        ({"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs", "is not supported by this model."),
        ({"tools": [{"type": "custom"}]}, "tools", "'custom' is not supported."),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice", "'allowed_tools' is not supported."),
        ({"response_format": {"type": "grammar"}}, "response_format", "'grammar' is not supported."),
        ({"messages": [HI[0] | {"content": [{"type": "image_url"}]}]}, "messages", "'image_url' is not supported."),
    ):
        with pytest.raises(openai.BadRequestError) as refused:
            await model.client.chat.completions.create(model="a", messages=HI, extra_body=fields)
        assert (refused.value.code, refused.value.param) == ("not_supported", param)
        assert refused.value.body["message"].endswith(message)

    deep = json.loads('{"a":' * 40 + "1" + "}" * 40)
    called = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "now", "arguments": "{"}}]}
    for fields, named in (
        ({"tools": [WEATHER, WEATHER]}, "same name"),
        ({"tools": [WEATHER] * 129}, "limit is 128"),
        ({"tools": [{"type": "function", "function": {"name": "a", "parameters": deep}}]}, "32 deep"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": deep}}}, "32 deep"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "'other'"),
        ({"messages": [*HI, called]}, "arguments is not JSON"),
        ({"logprobs": True, "top_logprobs": 21}, "highest allowed is 20"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"chat_template_kwargs": {"messages": []}}, "may not set messages"),
    ):
        status, answer = await api.call("POST", "/v1/chat/completions", {"model": "a", "messages": HI} | fields)
        assert status == 422 and named in answer["error"]["message"], answer
