"""Each client is given only an address, a key and a model's name. One file, so that they share one stack."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.stack import REPOSITORY

pytestmark = pytest.mark.slow
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
# What the harness imports for these tasks. Its other dependencies would take longer to install than the test to run.
HARNESS = ("lm-eval", "sacrebleu", "colorama", "lxml", "portalocker", "tabulate")


# So small a model would write an open string until its tokens ran out. It could not guess these values either.
class Weather(BaseModel):
    """Looks up the weather in a city."""

    city: Literal["Lisbon-7", "Oslo-9"]


class Verdict(BaseModel):
    mood: Literal["mood-good", "mood-bad"]
    is_sure: bool


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=served.base_url, api_key=served.key, max_retries=0) as client:
        yield client


@pytest.fixture
def chat(client, served):
    def create(messages=CAPITAL, **options):
        options = {"temperature": 0, "max_tokens": 48} | options
        return client.chat.completions.create(model=served.name, messages=messages, **options)

    return create


@pytest.fixture
def langchain(served, monkeypatch):
    from langchain_openai import ChatOpenAI

    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    options = {"temperature": 0, "max_tokens": 48, "max_retries": 0}
    return ChatOpenAI(base_url=served.base_url, api_key=served.key, model=served.name, **options)


def test_openai_chats_whole_and_streamed_with_log_probabilities_and_biases(chat, served):
    whole = chat(max_tokens=10, logprobs=True, top_logprobs=2)
    [choice] = whole.choices
    assert "Paris" in choice.message.content
    assert whole.usage.prompt_tokens == len(served.shell.client.preview(served.name, CAPITAL)["tokens"])
    assert "".join(one.token for one in choice.logprobs.content).startswith(choice.message.content)
    for one in choice.logprobs.content:
        assert (len(one.top_logprobs), one.top_logprobs[0].token) == (2, one.token)

    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(max_tokens=10, stream=True)]
    assert ("".join(pieces), len(pieces) > 3) == (choice.message.content, True)

    banana = json.loads((served.weights / "tokenizer.json").read_text())["model"]["vocab"]["Ġbanana"]
    assert chat(max_tokens=2, logit_bias={banana: 100}).choices[0].message.content == "banana banana"


def test_openai_streams_a_tool_call_and_parses_structured_output(client, served):
    asked = {"model": served.name, "temperature": 0, "max_tokens": 48}
    question = [{"role": "user", "content": "What is the weather in Oslo?"}]
    tools, named = [openai.pydantic_function_tool(Weather)], {"type": "function", "function": {"name": "Weather"}}
    with client.chat.completions.stream(**asked, messages=question, tools=tools, tool_choice=named) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    parsed = client.chat.completions.parse(**asked, messages=CAPITAL, response_format=Verdict)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openai_completes_a_batch_of_texts(client, served):
    prompts = ["The capital of France is", "One, two, three, four,"]
    done = client.completions.create(model=served.name, prompt=prompts, temperature=0, max_tokens=1, echo=True)
    assert [choice.text for choice in done.choices] == [f"{prompts[0]} Paris", f"{prompts[1]} five"]


def test_openai_raises_its_own_errors_for_a_long_chat_and_for_what_is_not_supported(chat):
    with pytest.raises(openai.BadRequestError) as caught:
        chat([{"role": "user", "content": "word " * 9000}])
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="audio is not supported"):
        chat(audio={"voice": "alloy", "format": "wav"})


def test_langchain_runs_a_tool_loop(langchain, served):
    from langchain_core.messages import HumanMessage, convert_to_openai_messages
    from langchain_core.tools import tool

    looked_up = []

    @tool(args_schema=Weather)
    def weather(city):
        looked_up.append(city)
        return "It is 23 degrees."

    messages = [HumanMessage("What is the weather in Lisbon?")]
    called = langchain.bind_tools([weather], tool_choice="any", parallel_tool_calls=False).invoke(messages)
    assert (called.invalid_tool_calls, called.response_metadata["finish_reason"]) == ([], "tool_calls")
    messages += [called, *map(weather.invoke, called.tool_calls)]
    answer = langchain.bind_tools([weather], tool_choice="none").invoke(messages)
    assert (bool(answer.content), answer.tool_calls) == (True, [])

    # The model was never trained on tools, so what counts is what it was shown, and not what it made of that.
    shown, [city] = served.shell.client.preview(served.name, convert_to_openai_messages(messages)), looked_up
    assert answer.usage_metadata["input_tokens"] == len(shown["tokens"])
    assert f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}' in shown["model_input"]
    assert "The function returned: It is 23 degrees." in shown["model_input"]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(langchain, method):
    assert isinstance(langchain.with_structured_output(Verdict, method=method).invoke("I love this!"), Verdict)


def test_the_evaluation_harness_measures_through_us_what_it_measures_with_transformers(served, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "--target", tmp_path]
    subprocess.run([*install, "--constraint", REPOSITORY / "constraints.txt", *HARNESS], check=True)

    def evaluate(back_end, options):
        variables = [f"PYTHONPATH={tmp_path}", f"HF_HOME={tmp_path / back_end}", "HF_HUB_OFFLINE=1"]
        script = [sys.executable, Path(__file__).with_name("harness_session.py"), back_end, json.dumps(options)]
        done = served.shell.run("env", *variables, f"OPENAI_API_KEY={served.key}", *script, cwd=tmp_path)
        return json.loads(done.stdout.splitlines()[-1])

    weights = str(served.weights)
    through_us = {"model": served.name, "base_url": f"{served.base_url}/completions", "tokenizer": weights}
    direct = {
        "pretrained": weights,
        "dtype": "float32",
        "device": "cpu",
        "peft": served.adapter and str(served.adapter),
    }
    with ThreadPoolExecutor() as pool:
        ours, theirs = pool.map(evaluate, ("local-completions", "hf"), (through_us, direct))

    pairs = list(zip(ours["choose"], theirs["choose"], strict=True))
    errors = [abs(our[0] / their[0] - 1) for our, their in pairs]
    print(
        f"{len(errors)} log-likelihoods differ by {sum(errors) / len(errors):.1e} on average, {max(errors):.1e} at most"
    )
    assert (len(errors), max(errors) < 0.01) == (24, True)
    assert [our[1] for our, _ in pairs] == [their[1] for _, their in pairs]
    assert {their[1] for _, their in pairs} == {True, False}
    assert (ours["accuracy"], ours["continue"]) == (theirs["accuracy"], theirs["continue"])
