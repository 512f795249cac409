import asyncio

import openai
import pytest

from modelyard.inference.vocabulary import Vocabulary
from tests.support.installation import KEY
from tests.support.waiting import eventually

HI = [{"role": "user", "content": "hi"}]
ONE = {"best_of": 1}


@pytest.fixture
async def client(api, installation):
    async with installation.services("deployer"):
        await installation.serve("a")
    url = f"http://127.0.0.1:{installation.settings.port}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key=KEY, max_retries=0) as opened:
        yield opened


async def test_a_completion_goes_through_the_submissions_formatter_with_the_callers_sampling(api, client, installation):
    await api.ok("PUT", "/aliases/prod", {"submission_id": "a"})
    await installation.upload("pending")
    assert [model.id async for model in client.models.list()] == ["prod", "a"]
    assert (await client.models.retrieve("prod")).owned_by == "admin"

    messages = [
        {"role": "system", "content": "kind"},
        {"role": "assistant", "content": "yes?"},
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
    ]
    answer = await client.chat.completions.create(
        model="prod", messages=messages, temperature=0.5, max_tokens=4096, stop="END", seed=7, n=2, tools=[]
    )
    sent = installation.orders.requests("a")[-1]
    prompt = Vocabulary(installation.tokenizer.decode()).decode(sent["prompt"])
    assert prompt.endswith("Persona: kind\n####\n\n<START>\nBot: yes?\nUser: hi\nBot:")
    assert [sent[key] for key in ("temperature", "max_tokens", "stop", "seed", "n")] == [0.5, 64, ["\n", "END"], 7, 8]
    assert [(one.message.content, one.finish_reason) for one in answer.choices] == [
        ("reply 1", "stop"),
        ("reply 0", "stop"),
    ]
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.completion_tokens) == ("a", len(sent["prompt"]), 2)

    for options, error, named in (
        ({"model": "nobody"}, openai.NotFoundError, "nobody"),
        ({"model": "pending", "stream": True}, openai.ConflictError, "pending"),
        ({"tools": [{"type": "function"}]}, openai.UnprocessableEntityError, "tools"),
        ({"temperature": 3}, openai.UnprocessableEntityError, "temperature"),
        ({"n": 9, "stream": True}, openai.UnprocessableEntityError, "best_of"),
        ({"messages": []}, openai.UnprocessableEntityError, "messages"),
    ):
        with pytest.raises(error, match=named):
            await client.chat.completions.create(**{"model": "a", "messages": HI} | options)


async def test_one_candidate_streams_as_it_is_written_and_the_best_of_several_at_the_end(client, installation):
    async with client.chat.completions.stream(model="a", messages=HI) as stream:
        assert (await stream.get_final_completion()).choices[0].message.content == "reply 1"

    installation.orders.give("a", "hang")
    options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": ONE}
    text = ""
    async for chunk in await client.chat.completions.create(model="a", messages=HI, **options):
        text += "".join(choice.delta.content for choice in chunk.choices)
        if text == "one":
            installation.orders.lift("a", "hang")
    assert (text, chunk.usage.completion_tokens) == ("one two", 4)

    installation.orders.give("a", "fail", "1")
    with pytest.raises(openai.APIError, match="stream ended"):
        [chunk async for chunk in await client.chat.completions.create(model="a", messages=HI, **options)]
    installation.orders.give("a", "broken")
    with pytest.raises(openai.InternalServerError, match="scripted failure"):
        await client.chat.completions.create(model="a", messages=HI, **options)


async def test_a_client_that_hangs_up_cancels_its_generation_and_frees_its_place(api, client, installation):
    async def streamed(**extra):
        async with await client.chat.completions.create(
            model="a", messages=HI, stream=True, extra_body=extra
        ) as chunks:
            return [chunk async for chunk in chunks]

    orders = installation.orders
    orders.give("a", "hang")
    ways = (
        lambda: api.call("POST", "/models/a/chat", {}),
        lambda: client.chat.completions.create(model="a", messages=HI),
        streamed,
        lambda: streamed(**ONE),
    )
    for number, way in enumerate(ways, 1):
        before = len(orders.requests("a"))
        asking = asyncio.create_task(way())
        await eventually(lambda before=before: len(orders.requests("a")) > before)
        with pytest.raises(openai.RateLimitError):
            await client.chat.completions.create(model="a", messages=HI)
        asking.cancel()
        await eventually(lambda number=number: orders.hangups("a") == number)
    orders.lift("a", "hang")
    assert (await client.chat.completions.create(model="a", messages=HI)).choices
