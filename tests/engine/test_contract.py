"""What Modelyard relies on from an engine, shown on the built-in one and on real vLLM."""

import asyncio
import contextlib
import json
import re
import shutil
from collections import Counter
from types import SimpleNamespace

import jsonschema_rs
import pytest
import torch
import transformers
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from tokenizers import Tokenizer

from modelyard.domain.engines.sizing import ADAPTER_SLOTS
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.engine_client import Decoding, EngineClient, EngineError
from modelyard.inference.engine_options import MAX_NESTING, MAX_REFERENCE_DEPTH
from modelyard.runtimes.start_output import cold_start_of
from tests.engine.checkpoints import ENDING_PROMPT, PROMPT, Reference, end_tokens_of, quantize, text_of, tokens_of
from tests.engine.running import CONTEXT_LENGTH, NAME, Engine, engine_spec
from tests.support.adapters import save_adapter
from tests.support.models import edit_json, save_tokenizer, tiny_llama, tiny_scorer
from tests.support.vllm import vllm_command
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
TIMEOUT = 120
PLAIN = {"top_k": 0, "stopping_words": [], "best_of": 1, "max_output_tokens": 12}
# Longer than a block of vLLM's prefix cache.
LONG_PROMPT = [3 + step * 7 % 500 for step in range(150)]
GREEDY = GenerationParams(**PLAIN, temperature=0)
LONG_CONTEXT = 8192
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Zürich", "東京"]},
        "days": {"type": "integer", "minimum": 10, "maximum": 90, "multipleOf": 7},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["city", "days", "stops"],
    "additionalProperties": False,
    "$defs": {"stop": {"anyOf": [{"type": "string", "pattern": "^[a-f]{3}$"}, {"type": "null"}]}},
}
ADAPTER_KINDS = [
    {},
    {"target_modules": ["q_proj", "v_proj"], "r": 32, "lora_alpha": 64},
    {"use_rslora": True},
    {"rank_pattern": {"k_proj": 2, "layers.1.mlp.up_proj": 8}, "alpha_pattern": {"o_proj": 20, "k_proj": 3}},
    {"target_modules": ["down_proj", "up_proj"], "layers_to_transform": [1], "r": 1},
]


@pytest.fixture(scope="module")
def scorer_folder(tmp_path_factory):
    return tiny_scorer(tmp_path_factory.mktemp("scorer"))


@pytest.fixture(scope="module", params=["builtin", "vllm"])
def engines(request, tmp_path_factory, words, scorer_folder):
    """Three engines that start at the same moment, as they may under the deployer."""
    command = vllm_command() if request.param == "vllm" else None
    home = tmp_path_factory.mktemp(request.param)
    with contextlib.ExitStack() as stack:

        def start(name, folder, **fields):
            spec = engine_spec(engine=request.param, **fields)
            return stack.enter_context(Engine(spec, folder, home / f"{name}.log", command))

        chat, scorer = start("chat", words, adapter_rank=32), start("scorer", scorer_folder, kind="scorer")
        # No JSON can be made of the words, so this one has a byte-level tokenizer.
        save_tokenizer(quantize(words, home / "fp8", "FP8_DYNAMIC"))
        edit_json(home / "fp8" / "config.json", max_position_embeddings=LONG_CONTEXT)
        fp8 = start("fp8", home / "fp8", quantization="fp8", adapter_rank=32, context_length=LONG_CONTEXT)
        fp8.tokenizer = Tokenizer.from_file(str(home / "fp8" / "tokenizer.json"))
        yield SimpleNamespace(chat=chat.ready(), scorer=scorer.ready(), fp8=fp8.ready())


def test_the_output_says_how_long_each_part_of_the_start_took(engines):
    for engine in (engines.chat, engines.scorer):
        took = cold_start_of(engine.log.read_text(), None, None)
        assert None not in (took.loading, took.warming_up)
        assert took.compiling == 0


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, words):
    """More than an engine has slots for, each with what PEFT computes."""
    home, made = tmp_path_factory.mktemp("adapters"), {}
    for number in range(ADAPTER_SLOTS + 2):
        folder = save_adapter(words, home / str(number), seed=number, **ADAPTER_KINDS[number % len(ADAPTER_KINDS)])
        made[f"lora-{number}"] = SimpleNamespace(folder=str(folder), peft=Reference(words, adapter=folder))
    return made


@pytest.fixture
async def chat(engines, session):
    """The adapters that a test loads are unloaded after it."""
    client = EngineClient(session, engines.chat.url, NAME)
    yield client
    for name in set(await client.models(timeout=TIMEOUT)) - {NAME}:
        await client.unload_adapter(name, timeout=TIMEOUT)


@pytest.fixture
def complete(engines, session):
    async def complete(
        prompt=PROMPT,
        *,
        engine=engines.chat,
        model=NAME,
        seed=1,
        stop_token_ids=(),
        ignore_eos=False,
        top=None,
        **params,
    ):
        return await EngineClient(session, engine.url, model).complete(
            prompt,
            GenerationParams(**PLAIN | params),
            timeout=TIMEOUT,
            seed=seed,
            stop_token_ids=stop_token_ids,
            ignore_eos=ignore_eos,
            decoding=Decoding(top_logprobs=top),
        )

    return complete


@pytest.fixture
def first_tokens(complete):
    """How often each text comes first, in 256 draws."""

    async def first_tokens(**params):
        rounds = [await complete(best_of=64, max_output_tokens=1, seed=1000 * seed, **params) for seed in range(4)]
        return Counter(candidate.text for candidates in rounds for candidate in candidates)

    return first_tokens


def likeliest(probabilities, count):
    return {text_of([token]) for token in probabilities.topk(count).indices.tolist()}


async def test_its_metrics_show_progress_and_whether_it_has_requests(engines, session, complete):
    async def load_when(client, condition):
        async def reached():
            load = await client.load(timeout=TIMEOUT)
            return condition(load) and load

        return await eventually(reached)

    chat, scorer = (EngineClient(session, engine.url, NAME) for engine in (engines.chat, engines.scorer))
    idle = await load_when(chat, lambda load: load.requests == 0)

    async def keep_it_busy():
        while True:
            await complete(best_of=8, max_output_tokens=100, ignore_eos=True)

    busy = asyncio.create_task(keep_it_busy())
    await load_when(chat, lambda load: load.requests and load.progress != idle.progress)
    # Also after a client has hung up, or a drain would wait for nothing.
    busy.cancel()
    await load_when(chat, lambda load: load.requests == 0)

    idle = await scorer.load(timeout=TIMEOUT)
    await scorer.classify(PROMPT, timeout=TIMEOUT)
    await load_when(scorer, lambda load: load.requests == 0 and load.progress != idle.progress)


async def test_it_is_healthy_and_names_its_model_and_version(engines, session):
    async with session.get(f"{engines.chat.url}/health") as health:
        assert health.status == 200
    async with session.get(f"{engines.chat.url}/v1/models") as models:
        [card] = (await models.json())["data"]
    assert (card["id"], card["max_model_len"]) == (NAME, CONTEXT_LENGTH)
    assert (await EngineClient(session, engines.chat.url, NAME).version(timeout=TIMEOUT))[0].isdigit()


@pytest.mark.parametrize("prompt", [PROMPT, [5], [3 + step * 7 % 500 for step in range(700)]], ids=len)
async def test_greedy_text_and_logprobs_are_those_of_transformers(complete, reference, prompt):
    expected = reference.greedy(prompt, 12)
    [candidate] = await complete(prompt, temperature=0)
    assert (candidate.text, candidate.finish_reason) == (text_of(expected), "length")
    assert candidate.token_logprobs == pytest.approx(reference.logprobs(prompt, expected), abs=2e-3)


async def test_a_text_prompt_is_its_tokens_and_the_repos_sampling_settings_are_ignored(engines, session, reference):
    request = {"model": NAME, "prompt": text_of(PROMPT), "temperature": 0}
    async with session.post(f"{engines.chat.url}/v1/completions", json=request) as response:
        answer = await response.json()
    assert answer["choices"][0]["text"] == text_of(reference.greedy(PROMPT, 16))
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (len(PROMPT), 16)


async def test_each_of_n_candidates_continues_its_own_text_with_raw_logprobs(complete, reference):
    candidates = await complete(best_of=8, temperature=0.7, top_k=5, presence_penalty=1)
    assert len({candidate.text for candidate in candidates}) == 8
    for candidate in candidates:
        reply = tokens_of(candidate.text)
        assert candidate.token_logprobs[: len(reply)] == pytest.approx(reference.logprobs(PROMPT, reply), abs=2e-3)


async def test_temperature_zero_still_gives_best_of_candidates(complete, reference):
    candidates = await complete(best_of=3, temperature=0)
    assert [candidate.text for candidate in candidates] == [text_of(reference.greedy(PROMPT, 12))] * 3


async def test_a_seed_repeats_its_candidates_and_nothing_else_does(complete):
    async def texts(seed):
        return [candidate.text for candidate in await complete(best_of=4, seed=seed)]

    assert await texts(7) == await texts(7) != await texts(70)
    assert await texts(None) != await texts(None)


async def test_requests_at_once_get_what_each_gets_alone(complete):
    def ask(number):
        return complete(PROMPT[number:], best_of=1 + number, max_output_tokens=40 - 5 * number, seed=number, top_k=3)

    alone = [await ask(number) for number in range(5)]
    together = await asyncio.gather(*map(ask, range(5)))
    assert [[one.text for one in many] for many in together] == [[one.text for one in many] for many in alone]


@pytest.mark.parametrize("temperature", [0.4, 1, 2])
async def test_tokens_are_drawn_at_the_given_temperature(first_tokens, reference, temperature):
    probabilities = reference.next_probabilities(PROMPT, temperature)
    drawn = await first_tokens(temperature=temperature)
    share = sum(drawn[text] for text in likeliest(probabilities, 10)) / drawn.total()
    # Three standard errors at most.
    assert share == pytest.approx(float(probabilities.topk(10).values.sum()), abs=0.095)


async def test_top_k_keeps_the_k_likeliest_tokens(first_tokens, reference):
    assert set(await first_tokens(top_k=4)) == likeliest(reference.next_probabilities(PROMPT), 4)


@pytest.mark.parametrize("off", [0, -1])
async def test_top_k_can_be_off(first_tokens, off):
    assert len(await first_tokens(top_k=off, temperature=2)) > 100


async def test_top_p_keeps_the_fewest_tokens_that_reach_it_after_temperature(first_tokens, reference):
    probabilities = reference.next_probabilities(PROMPT, 0.7)
    top = probabilities.topk(4).values
    top_p = float(top[:3].sum() + top[3] / 2)
    assert set(await first_tokens(top_p=top_p, temperature=0.7)) == likeliest(probabilities, 4)


async def test_min_p_is_relative_to_the_likeliest_token_after_temperature(first_tokens, reference):
    probabilities = reference.next_probabilities(PROMPT, 2)
    top = probabilities.topk(6).values
    min_p = float(top[4:].mean() / top[0])
    assert set(await first_tokens(min_p=min_p, temperature=2)) == likeliest(probabilities, 5)


@pytest.mark.parametrize("first", ["top_k", "min_p"])
async def test_top_p_applies_to_what_the_other_filters_leave(first_tokens, reference, first):
    probabilities = reference.next_probabilities(PROMPT)
    top = probabilities.topk(7).values
    six_left = {"top_k": 6, "min_p": float(top[5:].mean() / top[0])}[first]
    top_p = float((top[:2].sum() + top[2] / 2) / top[:6].sum())
    assert set(await first_tokens(top_p=top_p, **{first: six_left})) == likeliest(probabilities, 3)


@pytest.mark.parametrize(
    "penalties",
    [
        {"presence_penalty": 2},
        {"presence_penalty": -1.5},
        {"frequency_penalty": 2},
        {"frequency_penalty": -1.5},
        {"repetition_penalty": 2},
        {"repetition_penalty": 0.6},
        {"repetition_penalty": 0.5, "frequency_penalty": 1.5, "presence_penalty": 0.5},
    ],
    ids=str,
)
async def test_penalties_change_the_greedy_reply_by_their_formulas(complete, reference, words, penalties):
    params = GenerationParams(**penalties)

    def penalized(logits, reply):
        for token in set(PROMPT + reply):
            logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token, count in Counter(reply).items():
            logits[token] -= params.presence_penalty + params.frequency_penalty * count
        return logits

    expected = reference.greedy(PROMPT, 40, penalized)
    length = min([expected.index(end) for end in end_tokens_of(words) if end in expected], default=40)
    assert expected[:length] != reference.greedy(PROMPT, length)
    [candidate] = await complete(temperature=0, max_output_tokens=40, **penalties)
    assert candidate.text == text_of(expected[:length])


async def test_a_stopping_word_across_two_tokens_cuts_the_text_before_it(complete, reference):
    tokens = reference.greedy(PROMPT, 12)
    word = text_of(tokens[3:5])[2:-1]
    never = [f"never {number}" for number in range(30)]
    [candidate] = await complete(temperature=0, stopping_words=[text_of(tokens[8:9]), word, *never])
    assert (candidate.text, candidate.finish_reason) == (text_of(tokens[:3]) + " w", "stop")
    assert len(candidate.token_logprobs) == 5


async def test_a_stopping_word_in_the_prompt_stops_nothing(complete):
    [candidate] = await complete(temperature=0, stopping_words=[text_of(PROMPT[-2:])])
    assert candidate.finish_reason == "length"


async def test_a_stop_token_ends_the_reply_and_is_not_in_its_text(complete, reference):
    tokens = reference.greedy(PROMPT, 5)
    [candidate] = await complete(temperature=0, stop_token_ids=[tokens[4]])
    assert (candidate.text, candidate.finish_reason) == (text_of(tokens[:4]), "stop")
    assert len(candidate.token_logprobs) == 5


async def test_an_end_token_of_generation_config_ends_the_reply(complete, reference):
    [candidate] = await complete(ENDING_PROMPT, temperature=0)
    assert (candidate.text, candidate.finish_reason) == (text_of(reference.greedy(ENDING_PROMPT, 3)), "stop")


async def test_a_reply_goes_past_the_end_token_when_asked(complete):
    [candidate] = await complete(ENDING_PROMPT, temperature=0, ignore_eos=True)
    assert (len(candidate.token_logprobs), candidate.finish_reason) == (12, "length")


@pytest.mark.parametrize("prompt", [[5], PROMPT, [3 + step * 7 % 500 for step in range(300)]], ids=len)
async def test_a_prompts_logprobs_are_those_of_transformers_also_once_it_is_cached(engines, session, reference, prompt):
    client = EngineClient(session, engines.chat.url, NAME)
    for _ in range(2):
        given = await client.prompt_logprobs(prompt, timeout=TIMEOUT)
        assert given == pytest.approx(reference.logprobs(prompt[:1], prompt[1:]), abs=2e-3)


async def test_a_reply_ends_where_the_context_does(complete):
    [candidate] = await complete([9] * (CONTEXT_LENGTH - 3), temperature=0)
    assert (len(candidate.token_logprobs), candidate.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": [9] * (CONTEXT_LENGTH + 1)}, f"400.*maximum context length is {CONTEXT_LENGTH}"),
        ({"prompt": [9] * CONTEXT_LENGTH}, "400"),
        ({"prompt": [9, 512]}, "400.*512.*out of vocabulary"),
        ({"prompt": [9, -1]}, "400"),
        ({"prompt": []}, "400"),
        ({"model": "another_v1"}, "404.*another_v1"),
    ],
    ids=["too long", "no room", "id too high", "id below zero", "empty", "another model"],
)
async def test_a_bad_request_is_refused_and_the_engine_serves_on(complete, fields, cause):
    with pytest.raises(EngineError, match=cause) as refusal:
        await complete(**fields)
    assert refusal.value.code == "engine_refused"
    assert await complete()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -1),
        ("top_p", 0),
        ("top_k", -2),
        ("min_p", 2),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("repetition_penalty", 0),
        ("max_tokens", -1),
        ("n", 0),
        ("stop", [""]),
    ],
)
async def test_a_bad_value_is_refused_by_name(engines, session, field, value):
    request = {"model": NAME, "prompt": PROMPT, field: value}
    async with session.post(f"{engines.chat.url}/v1/completions", json=request) as response:
        assert response.status == 400
        assert field in (await response.json())["error"]["message"]


async def test_an_fp8_checkpoint_stays_close_to_its_source(complete, engines, reference):
    candidates = await complete(engine=engines.fp8, best_of=4, top_k=3, max_output_tokens=6, top=0)
    errors = [
        abs(given - exact)
        for candidate in candidates
        for given, exact in zip(candidate.token_logprobs, reference.logprobs(PROMPT, candidate.token_ids), strict=True)
    ]
    assert len(errors) > 12
    # Rounding shows; with a scale misapplied, its likeliest tokens would be ordinary ones to the source.
    assert 0.005 < sum(errors) / len(errors) < 0.6


@pytest.mark.parametrize("tokens", [PROMPT, [1, *PROMPT * 60, 2]], ids=len)
async def test_classify_gives_the_raw_scores_of_transformers(engines, session, scorer_folder, tokens):
    expected = Reference(scorer_folder, transformers.AutoModelForSequenceClassification).logits(tokens)
    scores = await EngineClient(session, engines.scorer.url, NAME).classify(tokens, timeout=TIMEOUT)
    assert scores == pytest.approx(expected.tolist(), abs=1e-4)


async def test_classify_scores_several_inputs_in_order(engines, session, scorer_folder):
    inputs, scorer = (
        [PROMPT, PROMPT[:2], PROMPT * 3],
        Reference(scorer_folder, transformers.AutoModelForSequenceClassification),
    )
    found = await EngineClient(session, engines.scorer.url, NAME).classify_all(inputs, timeout=TIMEOUT)
    assert found == [pytest.approx(scorer.logits(tokens).tolist(), abs=1e-4) for tokens in inputs]


async def test_a_stream_adds_up_to_the_whole_reply_and_never_shows_its_stopping_word(engines, session):
    engine = EngineClient(session, engines.chat.url, NAME)
    params = GenerationParams(temperature=0, best_of=1, max_output_tokens=16, stopping_words=[])
    [free] = await engine.complete(PROMPT, params, timeout=TIMEOUT)
    middle = len(free.text) // 2
    for stops, reason in (([], "length"), ([free.text[middle - 3 : middle + 6]], "stop")):
        asked = params.model_copy(update={"stopping_words": stops})
        [whole] = await engine.complete(PROMPT, asked, timeout=TIMEOUT)
        parts = [part async for part in engine.stream(PROMPT, asked, timeout=TIMEOUT)]
        assert ("".join(part.text for part in parts), parts[-1].finish_reason) == (whole.text, reason)
        assert [one for part in parts for one in part.token_logprobs] == pytest.approx(whole.token_logprobs, abs=1e-3)
        assert len(parts) > 1
    with pytest.raises(EngineError, match="refused"):
        await anext(engine.stream([9] * (CONTEXT_LENGTH + 1), params, timeout=TIMEOUT))


async def test_classify_takes_a_list_of_texts_and_activates_by_default(engines, session, scorer_folder):
    texts = ["The lighthouse keeper", "wrote every week."]
    async with session.post(f"{engines.scorer.url}/classify", json={"model": NAME, "input": texts}) as response:
        data = (await response.json())["data"]
    scorer = Reference(scorer_folder, transformers.AutoModelForSequenceClassification)
    tokenizer = transformers.AutoTokenizer.from_pretrained(scorer_folder)
    for entry, text in zip(data, texts, strict=True):
        assert entry["probs"] == pytest.approx(torch.sigmoid(scorer.logits(tokenizer.encode(text))).tolist(), abs=1e-4)
        assert (entry["label"], entry["num_classes"]) == ("LABEL_0", 1)


async def test_a_scorer_refuses_too_many_tokens_and_completions(engines, session, complete):
    scorer = EngineClient(session, engines.scorer.url, NAME)
    for call in (scorer.classify([9] * (CONTEXT_LENGTH + 1), timeout=TIMEOUT), complete(engine=engines.scorer)):
        with pytest.raises(EngineError) as refusal:
            await call
        assert refusal.value.code == "engine_refused"


async def assert_answers_like(client, reference):
    [candidate], read = await asyncio.gather(
        client.complete(PROMPT, GREEDY, timeout=TIMEOUT, ignore_eos=True),
        client.prompt_logprobs(LONG_PROMPT, timeout=TIMEOUT),
    )
    expected = reference.greedy(PROMPT, 12)
    assert candidate.text == text_of(expected)
    assert candidate.token_logprobs == pytest.approx(reference.logprobs(PROMPT, expected), abs=2e-3)
    assert read == pytest.approx(reference.logprobs(LONG_PROMPT[:1], LONG_PROMPT[1:]), abs=2e-3)


async def status_of(call):
    with pytest.raises(EngineError) as refusal:
        await call
    return refusal.value.status


async def test_adapters_at_once_each_answer_as_with_peft_beside_the_base_and_beyond_the_slots(
    chat, adapters, reference
):
    references = {NAME: reference} | {name: adapter.peft for name, adapter in adapters.items()}
    assert len({tuple(one.greedy(PROMPT, 12)) for one in references.values()}) == len(references)
    # The base takes part only while the last slot is empty, because vLLM's CPU kernels apply that slot to its rows.
    for names in ([NAME, *list(adapters)[: ADAPTER_SLOTS - 1]], list(adapters)):
        for name in sorted(set(names) - set(await chat.models(timeout=TIMEOUT))):
            await chat.load_adapter(name, adapters[name].folder, timeout=TIMEOUT)
        await asyncio.gather(*(assert_answers_like(chat.serving(name), references[name]) for name in names))


async def test_an_adapter_is_listed_and_served_only_while_it_is_loaded(chat, adapters):
    first, second = adapters["lora-0"], adapters["lora-1"]
    assert await status_of(chat.serving("mine").complete(PROMPT, GREEDY, timeout=TIMEOUT)) == 404
    await chat.load_adapter("mine", first.folder, timeout=TIMEOUT)
    assert await chat.models(timeout=TIMEOUT) == [NAME, "mine"]
    for taken in ("mine", NAME):
        assert await status_of(chat.load_adapter(taken, second.folder, timeout=TIMEOUT)) == 400
    await assert_answers_like(chat.serving("mine"), first.peft)

    await chat.unload_adapter("mine", timeout=TIMEOUT)
    assert await chat.models(timeout=TIMEOUT) == [NAME]
    assert await status_of(chat.serving("mine").complete(PROMPT, GREEDY, timeout=TIMEOUT)) == 404
    assert await status_of(chat.unload_adapter("mine", timeout=TIMEOUT)) == 404


async def test_a_prompt_that_the_base_has_read_is_read_again_for_an_adapter(chat, adapters):
    await chat.load_adapter("lora-0", adapters["lora-0"].folder, timeout=TIMEOUT)
    await chat.complete(LONG_PROMPT, GREEDY, timeout=TIMEOUT)
    [candidate] = await chat.serving("lora-0").complete(LONG_PROMPT, GREEDY, timeout=TIMEOUT, ignore_eos=True)
    peft = adapters["lora-0"].peft
    assert candidate.token_logprobs == pytest.approx(peft.logprobs(LONG_PROMPT, peft.greedy(LONG_PROMPT, 12)), abs=2e-3)


async def test_an_adapters_stream_shows_in_the_metrics_and_outlasts_its_unloading(chat, adapters):
    await chat.load_adapter("lora-0", adapters["lora-0"].folder, timeout=TIMEOUT)
    client, peft = chat.serving("lora-0"), adapters["lora-0"].peft
    idle = await client.load(timeout=TIMEOUT)

    async def is_busy():
        load = await client.load(timeout=TIMEOUT)
        return load.requests and load.progress != idle.progress

    async def is_drained():
        return (await client.load(timeout=TIMEOUT)).requests == 0

    async def keep_it_busy():
        while True:
            await client.complete(PROMPT, GenerationParams(**PLAIN | {"max_output_tokens": 100}), timeout=TIMEOUT)

    busy = asyncio.create_task(keep_it_busy())
    await eventually(is_busy)
    busy.cancel()

    parts = client.stream(PROMPT, GREEDY.model_copy(update={"max_output_tokens": 60}), timeout=TIMEOUT)
    first = await anext(parts)
    await chat.unload_adapter("lora-0", timeout=TIMEOUT)
    logprobs = first.token_logprobs + [one async for part in parts for one in part.token_logprobs]
    assert logprobs == pytest.approx(peft.logprobs(PROMPT, peft.greedy(PROMPT, 60)), abs=2e-3)
    await eventually(is_drained)


async def test_a_bad_adapter_is_refused_while_the_others_serve_on(engines, chat, adapters, words, reference, tmp_path):
    good = adapters["lora-0"]
    truncated = shutil.copytree(good.folder, tmp_path / "truncated")
    (truncated / "adapter_model.safetensors").write_bytes(b"\x10\x00")
    bad = {
        "missing": tmp_path / "missing",
        "truncated": truncated,
        "dora": save_adapter(words, tmp_path / "dora", use_dora=True),
        "rank": save_adapter(words, tmp_path / "rank", r=64),
        "wider": save_adapter(tiny_llama(tmp_path / "other", hidden_size=256), tmp_path / "wider"),
    }
    await chat.load_adapter("lora-0", good.folder, timeout=TIMEOUT)
    for name, folder in bad.items():
        status, _ = await asyncio.gather(
            status_of(chat.load_adapter(name, str(folder), timeout=TIMEOUT)),
            assert_answers_like(chat.serving("lora-0"), good.peft),
        )
        assert status in ((400,) if engines.chat.kind == "builtin" else (404, 500)), name
    assert await chat.models(timeout=TIMEOUT) == [NAME, "lora-0"]
    await chat.load_adapter("lora-1", adapters["lora-1"].folder, timeout=TIMEOUT)
    await assert_answers_like(chat.serving("lora-1"), adapters["lora-1"].peft)
    await assert_answers_like(chat, reference)


@pytest.fixture(params=["base", "adapter"])
def model(request, adapters, reference):
    """`of` gives a client of an engine for this model."""
    adapter = adapters["lora-0"]

    async def of(client):
        if request.param == "base":
            return client
        await client.load_adapter("lora-0", adapter.folder, timeout=TIMEOUT)
        return client.serving("lora-0")

    return SimpleNamespace(of=of, reference=reference if request.param == "base" else adapter.peft)


@pytest.fixture
async def speller(engines, session):
    """The engine that can write any text."""
    client = EngineClient(session, engines.fp8.url, NAME)
    yield client
    for name in set(await client.models(timeout=TIMEOUT)) - {NAME}:
        await client.unload_adapter(name, timeout=TIMEOUT)


async def whole_and_streamed(client, decoding, params=GREEDY, **options):
    """The stream's parts are joined into one candidate."""
    [whole] = await client.complete(PROMPT, params, timeout=TIMEOUT, decoding=decoding, **options)
    parts = [part async for part in client.stream(PROMPT, params, timeout=TIMEOUT, decoding=decoding, **options)]
    lists = ("token_logprobs", "token_ids", "top_logprobs")
    joined = {field: [one for part in parts for one in getattr(part, field)] for field in lists}
    return whole, parts[-1]._replace(text="".join(part.text for part in parts), **joined)


def top_rows(reference, prompt, following, count):
    rows = reference.logits(prompt + following)[len(prompt) - 1 :].log_softmax(-1)
    return [
        pytest.approx({one: float(row[one]) for one in [token, *row.topk(count).indices.tolist()]}, abs=2e-3)
        for row, token in zip(rows, following, strict=False)
    ]


@pytest.mark.parametrize("count", [0, 20])
async def test_biases_change_the_reply_and_not_its_top_logprobs(chat, model, count):
    biases = {model.reference.greedy(PROMPT, 1)[0]: -100, 300: 4.5}

    def biased(logits, _):
        return logits.index_add(0, torch.tensor(list(biases)), torch.tensor(list(biases.values())))

    expected = model.reference.greedy(PROMPT, 12, biased)
    assert 0 < expected.count(300) < 12
    for reply in await whole_and_streamed(await model.of(chat), Decoding(logit_bias=biases, top_logprobs=count)):
        assert (reply.token_ids, reply.text) == (expected, text_of(expected))
        assert reply.top_logprobs == top_rows(model.reference, PROMPT, expected, count)


async def test_a_prompt_is_read_with_the_likeliest_tokens_in_each_place(chat, model):
    read = await (await model.of(chat)).read(LONG_PROMPT, top_logprobs=5, timeout=TIMEOUT)
    assert read.token_ids == LONG_PROMPT[1:]
    assert read.top_logprobs == top_rows(model.reference, LONG_PROMPT[:1], LONG_PROMPT[1:], 5)


async def test_a_context_of_8192_tokens_is_read_and_continued(speller):
    prompt = [3 + step * 7 % 390 for step in range(LONG_CONTEXT - 3)]
    [reply] = await speller.complete(
        prompt, GREEDY, timeout=TIMEOUT, ignore_eos=True, decoding=Decoding(top_logprobs=0)
    )
    read = await speller.read(prompt + reply.token_ids[:2], top_logprobs=1, timeout=TIMEOUT)
    assert (len(reply.token_ids), len(read.token_logprobs)) == (3, LONG_CONTEXT - 2)
    # In 16 bits or fewer, a step rounds otherwise than a prompt.
    assert read.token_logprobs[-2:] == pytest.approx(reply.token_logprobs[:2], abs=0.3)


@pytest.mark.parametrize(("kept", "text"), [(False, ""), (True, "<|im_start|>" * 12)])
async def test_special_tokens_are_in_the_text_only_when_asked_for(speller, kept, text):
    for reply in await whole_and_streamed(speller, Decoding(logit_bias={1: 100}, special_tokens=kept)):
        assert (reply.text, reply.finish_reason) == (text, "length")


async def test_a_special_token_that_stops_the_reply_is_named_but_not_in_its_text(speller):
    decoding = Decoding(logit_bias={1: 100}, top_logprobs=0, special_tokens=True)
    for reply in await whole_and_streamed(speller, decoding, stop_token_ids=[1]):
        assert (reply.text, reply.token_ids, reply.finish_reason) == ("", [1], "stop")


def long_reply(**params):
    return GenerationParams(**PLAIN | {"max_output_tokens": 100} | params)


async def test_every_candidate_of_a_random_model_fits_the_schema_and_its_neighbour_is_free(speller, model):
    client = await model.of(speller)
    # The bias is for the end token and another special one, neither of which may cut into the JSON.
    decoding = Decoding(json_schema=SCHEMA, logit_bias={1: 100, 2: 100})
    candidates, [free] = await asyncio.gather(
        client.complete(
            PROMPT, long_reply(best_of=4, repetition_penalty=1.2), timeout=TIMEOUT, decoding=decoding, seed=1
        ),
        client.complete(PROMPT, GREEDY, timeout=TIMEOUT),
    )
    assert not free.text.startswith("{")
    assert len({candidate.text for candidate in candidates}) > 1
    for reply in (*candidates, *await whole_and_streamed(client, decoding, long_reply(temperature=0))):
        assert reply.finish_reason == "stop"
        jsonschema_rs.validate(SCHEMA, json.loads(reply.text))


async def test_an_adapter_chooses_otherwise_than_its_base_within_a_schema(speller, adapters):
    await speller.load_adapter("lora-0", adapters["lora-0"].folder, timeout=TIMEOUT)
    decoding = Decoding({"type": "string", "pattern": "^[a-z]{40}$"})
    base, adapted, again = [
        await client.complete(PROMPT, long_reply(temperature=0), timeout=TIMEOUT, decoding=decoding)
        for client in (speller, speller.serving("lora-0"), speller)
    ]
    assert base[0].text == again[0].text != adapted[0].text
    assert re.fullmatch("[a-z]{40}", json.loads(adapted[0].text))


async def test_each_request_has_its_own_schema_with_logprobs_among_what_it_allows(engines, speller):
    # vLLM's default library takes the first schema, and would ignore `multipleOf` in the second.
    cases = [({"const": 5}, "5"), ({"type": "integer", "minimum": 1, "maximum": 9, "multipleOf": 7}, "7")]
    for schema, text in cases:
        [reply] = await speller.complete(PROMPT, GREEDY, timeout=TIMEOUT, decoding=Decoding(schema, top_logprobs=2))
        assert (reply.text, reply.token_ids[0]) == (text, engines.fp8.tokenizer.token_to_id(text))
        assert sorted(reply.top_logprobs[0].values()) == pytest.approx([-9999, 0], abs=1e-4)


async def test_json_that_is_cut_short_says_why(speller):
    for params, reason in ((long_reply(max_output_tokens=3), "length"), (long_reply(stopping_words=["days"]), "stop")):
        for reply in await whole_and_streamed(speller, Decoding(SCHEMA), params):
            assert (reply.text[0], reply.finish_reason) == ("{", reason)


@pytest.mark.parametrize(
    ("decoding", "cause"),
    [
        (Decoding({"type": "strng"}), "JSON schema: Invalid type: strng$"),
        (Decoding({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (Decoding({"type": "integer", "minimum": 3, "maximum": 1}), "Unsatisfiable"),
        (Decoding({"type": "string", "pattern": "("}), "regex"),
        (Decoding({"$ref": "#/$defs/missing"}), "missing"),
        (Decoding({"$ref": "#"}), "follow"),
        (Decoding({"type": "string", "pattern": "a?" * 25_000}), "follow"),
        (Decoding(logit_bias={512: 1}), "512.*logit_bias"),
        (Decoding(top_logprobs=21), "20"),
    ],
    ids=["type", "keyword", "unsatisfiable", "pattern", "reference", "endless", "too complex", "bias", "top"],
)
async def test_a_bad_option_is_the_requests_fault_and_spoils_no_other(speller, decoding, cause):
    async def streamed():
        return [part async for part in speller.stream(PROMPT, GREEDY, timeout=TIMEOUT, decoding=decoding)]

    *refusals, [sound] = await asyncio.gather(
        speller.complete(PROMPT, GREEDY, timeout=TIMEOUT, decoding=decoding),
        streamed(),
        speller.complete(PROMPT, GREEDY, timeout=TIMEOUT, decoding=Decoding({"const": True})),
        return_exceptions=True,
    )
    assert sound.text == "true"
    for refusal in refusals:
        assert (refusal.code, refusal.status) == ("option_refused", 400), refusal.message
        assert re.search(cause, refusal.message)


async def test_the_deepest_schema_that_the_client_sends_does_not_end_the_engine(speller):
    def link(number):
        schema = {"$ref": f"#/$defs/{number + 1}", "minimum": 1}
        for _ in range(MAX_NESTING - 3):
            schema = {"items": schema}
        return schema

    count = MAX_REFERENCE_DEPTH // MAX_NESTING
    schema = {"$ref": "#/$defs/0", "$defs": {str(number): link(number) for number in range(count)} | {str(count): {}}}
    assert await speller.complete(PROMPT, long_reply(max_output_tokens=1), timeout=TIMEOUT, decoding=Decoding(schema))


async def test_a_schema_cannot_make_the_engine_fetch_another(speller, tmp_path):
    asked, app = [], web.Application()

    async def serve(request):
        asked.append(request.path)
        return web.json_response({"const": 1})

    app.router.add_get("/schema.json", serve)
    (tmp_path / "schema.json").write_text('{"const": 1}')
    async with Server(app, host="127.0.0.1") as server:
        for address in (str(server.make_url("/schema.json")), (tmp_path / "schema.json").as_uri()):
            call = speller.complete(PROMPT, GREEDY, timeout=TIMEOUT, decoding=Decoding({"$ref": address}))
            assert await status_of(call) == 400
    assert not asked
