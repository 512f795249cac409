"""Every kind of judge, through the gateway."""

import asyncio
import json
import math
from datetime import UTC, datetime

import pytest
from aiohttp import web
from pydantic import SecretStr
from typer.testing import CliRunner

from modelyard.broker import backups
from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.hub_tokens import TokenCipher
from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.chat.messages import Chat
from modelyard.domain.evaluations.evaluation import JudgeRef
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import OutageError, SubmissionError
from modelyard.inference.judging import external
from modelyard.inference.judging.judges import open_judge
from modelyard.inference.models import open_models
from modelyard.system import clock
from modelyard_cli.main import app
from tests.gateway.test_openai_features import TEMPLATE, Model
from tests.support import samples
from tests.support.installation import KEY
from tests.support.judge_service import completion, failure, judge_service, prefers_good, replies_in
from tests.support.ports import held_port
from tests.support.waiting import eventually

OLD, NEW, SECRET = "o" * 32, "n" * 32, "sk-very-secret"
PAIR = {"messages": [{"role": "user", "content": "A private question"}], "left": "good", "right": "bad"}
WON, UNREAD = (1, 1), (None, None)
CHAT = Chat(prompt="hi")


@pytest.fixture
def gateway_settings(monkeypatch):
    monkeypatch.setattr("modelyard_gateway.service._ENCRYPTION_INTERVAL", 0.1)
    monkeypatch.setattr(external, "_FIRST_DELAY", 0.001)
    return {"token_key": SecretStr(f"{NEW},{OLD}")}


@pytest.fixture
async def service(api):
    async with judge_service() as service:
        await add(api, service.url)
        yield service


@pytest.fixture
async def opened(api, installation):
    """Opens a judge as a worker does."""
    broker = installation.broker
    async with type(api.session)() as session:
        models = await open_models(broker, installation.store, session, api.settings)
        yield lambda kind, name, criteria=None, **fields: open_judge(
            JudgeRef(kind=kind, name=name, **fields), criteria, models, broker, api.settings
        )
        models.close()


async def add(api, url, **fields):
    return await api.ok("PUT", "/judges/outside", {"url": url, "model": "big", "key": SECRET} | fields)


async def verdict(api, name="outside", criteria=None, **pair):
    [found] = await api.ok("POST", f"/judges/{name}/verdicts", {"pairs": [PAIR | pair], "criteria": criteria})
    return "too long" if found["is_too_long"] else (found["as_first"], found["as_second"])


async def error(api, name="outside"):
    status, answer = await api.call("POST", f"/judges/{name}/verdicts", {"pairs": [PAIR]})
    assert SECRET not in str(answer)
    assert "private" not in str(answer)
    return status, answer["error"]["code"], answer["error"]["message"]


async def test_an_external_judge_sees_both_orders_and_is_asked_only_for_what_it_takes(api, service, opened):
    assert await verdict(api, criteria="Be kind.") == WON
    assert sorted(map(replies_in, service.requests)) == [("bad", "good"), ("good", "bad")]
    assert all("Be kind." in one["messages"][0]["content"] and one["model"] == "big" for one in service.requests)
    assert (set(service.keys), set(service.paths)) == ({f"Bearer {SECRET}"}, {"/v1/chat/completions"})
    assert (await verdict(api, right=" good\n"), len(service.requests)) == ((0.5, 0.5), 2)

    service.answer = lambda _: completion("A", {"A": 0.7, "B": 0.1, "tie": 0.2})
    assert await verdict(api) == pytest.approx((0.8, 0.2))
    for answer, expected in (
        (lambda _: completion("Both have their merits."), UNREAD),
        (lambda _: failure(400, "This model's maximum context length is 8 tokens."), "too long"),
        (lambda _: failure(400, "content_filter"), UNREAD),
    ):
        service.answer = answer
        assert await verdict(api) == expected

    def reasoning_model(request):
        if "logprobs" in request:
            return failure(403, "No logprobs for you.")
        return failure(400, "Only the default.") if "temperature" in request else prefers_good(request)

    service.answer, judge = reasoning_model, await opened("external", "outside")
    assert (await judge.compare(CHAT, "good", "bad")).share == 1
    service.requests.clear()
    assert ((await judge.compare(CHAT, "bad", "good")).share, len(service.requests)) == (0, 2)


async def test_an_external_judges_faults_have_their_own_codes_and_quote_nothing(api, service, opened, monkeypatch):
    monkeypatch.setattr(external, "MAX_RESPONSE", 2**16)
    await add(api, service.url, concurrency=1)
    for answer, expected, cause in (
        (lambda _: failure(401, f"{SECRET} is wrong"), (502, "judge_refused"), "its key is wrong"),
        (lambda request: failure(422, str(request)), (502, "judge_refused"), "422"),
        (lambda _: failure(307, Location=f"{service.url}/elsewhere"), (502, "judge_refused"), "redirects"),
        (lambda _: web.Response(body=b" " * 2**17), (502, "judge_refused"), "larger"),
        (lambda _: failure(503), (503, "judge_unavailable"), "503"),
    ):
        service.answer = answer
        *found, message = await error(api)
        assert (tuple(found), cause in message) == (expected, True), message
    assert set(service.paths) == {"/v1/chat/completions"}

    failures = [failure(500), failure(429)]
    service.answer = lambda request: failures.pop() if failures else prefers_good(request)
    assert await verdict(api) == WON

    # The pause holds for every worker, and not only for the one that was told.
    service.answer = lambda _: failure(429, **{"Retry-After": "600"})
    await error(api)
    service.answer, judge = prefers_good, await opened("external", "outside")
    with pytest.raises(OutageError) as caught:
        await judge.compare(CHAT, "good", "bad")
    assert 300 < caught.value.retry_after <= 600
    later = clock.now() + 601
    with clock.injected(lambda: later):
        assert (await judge.compare(CHAT, "good", "bad")).share == 1

    calls = (await add(api, f"http://127.0.0.1:{held_port()}", concurrency=1))["calls_today"]
    with pytest.raises(OutageError, match="Cannot connect"):
        await (await opened("external", "outside")).ask("?")
    assert (await api.ok("GET", "/judges"))[0]["calls_today"] == calls


async def test_calls_that_an_error_cancels_give_their_slots_back(api, installation, service):
    async def all_are_free():
        return not await locks.items()

    service.answer, locks = lambda _: failure(401), installation.broker.bucket(catalog.LOCKS)
    for _ in range(3):
        assert await api.refused("POST", "/judges/outside/verdicts", {"pairs": [PAIR] * 8}) == (502, "judge_refused")
        await eventually(all_are_free)


async def test_the_cap_and_the_limit_on_calls_at_once_hold_for_all_workers_together(api, service, opened):
    at_once, counts, two_have_come = [], [], asyncio.Event()

    async def slowly(request):
        at_once.append(request)
        counts.append(len(at_once))
        if len(at_once) == 2:
            two_have_come.set()
        await two_have_come.wait()
        await asyncio.sleep(0.02)
        at_once.pop()
        return completion("A")

    service.answer, noon = slowly, datetime(2030, 1, 1, 12, tzinfo=UTC).timestamp()
    with clock.injected(lambda: noon):
        await add(api, service.url, max_calls=7, concurrency=2)
        workers = [await opened("external", "outside") for _ in range(3)]
        asked = await asyncio.gather(*(worker.ask("?") for worker in workers * 4), return_exceptions=True)
        assert (len(service.requests), max(counts)) == (7, 2)
        assert [one.code for one in asked if isinstance(one, SubmissionError)] == ["judge_cap_reached"] * 5
        assert (await add(api, service.url, max_calls=7))["calls_today"] == 7
        assert (await error(api))[:2] == (403, "judge_cap_reached")


async def test_a_judges_key_is_encrypted_rotated_and_never_shown(api, installation, service):
    judges, new, old = installation.buckets.judges, TokenCipher(SecretStr(NEW)), TokenCipher(SecretStr(OLD))
    row = await judges.get("outside")
    assert (SECRET in row.model_dump_json() + str(await api.ok("GET", "/judges")), new.token_of(row)) == (False, SECRET)
    assert await backups.count_unreadable_tokens(installation.settings, SecretStr(OLD)) == 1
    await judges.put("outside", old.encrypted(row.model_copy(update={"token": "sk-old", "is_encrypted": False})))

    async def rotated():
        return new.opens(await judges.get("outside"))

    await eventually(rotated)
    assert (await verdict(api), service.keys[-1]) == (WON, "Bearer sk-old")
    for wrong in (
        {"url": f"http://me:{SECRET}@127.0.0.1/v1"},
        {"url": f"{service.url}?key={SECRET}"},
        {"url": "127.0.0.1/v1"},
        {"key": f"{SECRET}\nHost: x"},
    ):
        status, answer = await api.call("PUT", "/judges/other", {"url": service.url, "model": "m"} | wrong)
        assert (status, SECRET in str(answer)) == (422, False)
    assert (await add(api, f"{service.url}/chat/completions/", key=""))["url"] == service.url
    assert (await verdict(api), service.keys[-1]) == (WON, None)


async def test_conversations_go_only_to_the_service_that_was_named(api, installation, service, opened, key_for):
    await installation.upload("mine", asked={"private": True})
    await installation.buckets.aliases.move("outside", await installation.broker.events.state("mine"))
    assert (await error(api))[:2] == (409, "ambiguous_judge")
    assert await api.refused("PUT", "/judges/mine", {"url": service.url, "model": "m"}) == (409, "ambiguous_judge")
    await api.ok("DELETE", "/aliases/outside")
    stranger = await key_for("stranger")
    assert await api.refused("POST", "/judges/mine/verdicts", {"pairs": [PAIR]}, **stranger) == (404, "not_found")

    named = {"url": service.url, "model": "big"}
    before = await opened("external", "outside", **named)
    await add(api, service.url, key="another", max_calls=5)
    assert (await opened("external", "outside", " ", **named)).address == before.address
    assert (await opened("external", "outside", "Be kind.")).address != before.address
    await add(api, f"{service.url}/moved")
    assert (await opened("external", "outside")).address != before.address
    for use in (before.compare(CHAT, "good", "bad"), opened("external", "outside", **named)):
        with pytest.raises(SubmissionError, match="another service"):
            await use
    assert service.requests == []


@pytest.mark.slow
async def test_a_deployed_model_judges_without_its_recipe_also_through_the_openai_route(api, installation, opened):
    recipe = GenerationParams(temperature=1.5, stopping_words=["A"], presence_penalty=2, max_input_tokens=2000)
    async with installation.services("deployer"):
        await installation.serve("a", prompt_format="chat_template", chat_template=TEMPLATE, generation_params=recipe)
    model = Model(None, installation)
    model.writes("<think>\nB\n</think>\n\nA")
    assert await verdict(api, "a") == (1, 0)
    sent = model.sent()
    assert [sent[key] for key in ("n", "temperature", "stop", "presence_penalty")] == [1, 0, [], 0]
    assert (sent["max_tokens"] + len(sent["prompt"]), "A private question" in sent["text"]) == (2064, True)
    asked = len(installation.orders.requests("a"))
    assert (await verdict(api, "a", left="long " * 2000), len(installation.orders.requests("a"))) == ("too long", asked)
    model.writes("<think>\n" + "A\n" * 2000)
    assert await verdict(api, "a") == UNREAD

    # The engine gives the token that it writes a log-probability of -1, and its rival -0.5.
    a, b = map(model.tokenizer.token_to_id, "AB")
    installation.orders.give("a", "write", json.dumps({"free": [[b, "B"], [2, ""]], "rival": a}))
    weighed = pytest.approx((1 / (1 + math.exp(-0.5)), 1 / (1 + math.exp(0.5))))
    assert await verdict(api, "a") == weighed
    await add(api, f"http://127.0.0.1:{api.settings.port}/v1", model="a", key=KEY)
    assert [await verdict(api), await verdict(api, left="long " * 2000)] == [weighed, "too long"]
    await add(api, f"http://127.0.0.1:{api.settings.port}/v1", model="a")
    assert "its key is wrong" in (await error(api))[2]


async def test_a_models_address_covers_its_weights_and_its_prompt_format_but_not_its_sampling(installation, opened):
    variants = {
        "a": {},
        "same": {"generation_params": GenerationParams(temperature=0.1, best_of=2)},
        "weights": {"artifact": "other"},
        "adapter": {"adapter": (8, "works")},
        "format": {"formatter": PRESETS["chatml"]},
        "context": {"generation_params": GenerationParams(max_input_tokens=500)},
        "scorer": {"kind": "scorer"},
    }
    for name, fields in variants.items():
        await installation.upload(name, **{"artifact": "base"} | fields)
        await installation.broker.events.append(name, samples.deployed())
        await installation.pass_checks(name)
    addresses = [(await opened("chat", name)).address for name in variants]
    assert (addresses[0] == addresses[1], len(set(addresses))) == (True, len(variants) - 1)
    await installation.upload("pending")
    with pytest.raises(OutageError, match="not deployed yet"):
        await opened("chat", "pending")


@pytest.mark.slow
async def test_a_scorer_scores_only_replies_that_it_reads_whole(api, installation, opened):
    async with installation.services("deployer"):
        await installation.serve("s", kind="scorer", generation_params=GenerationParams(max_input_tokens=100))
    judge = await opened("scorer", "s")
    assert await judge.score(CHAT, ["one", "long " * 100, "two", " one"]) == [0.5, None, 1.5, 0.5]
    history = [{"sender": sender, "message": "old " * 9} for sender in ("user", "bot") * 9]
    assert await judge.score(Chat(chat_history=[*history, {"sender": "user", "message": "hi"}]), ["one"]) == [0.5]
    assert await judge.score(Chat(chat_history=[{"sender": "user", "message": "long " * 100}]), ["one"]) == [None]
    assert await verdict(api, "s") == (0, 0)
    assert await api.refused("POST", "/judges/s/verdicts", {"pairs": [PAIR], "criteria": "x"}) == (
        422,
        "invalid_request",
    )


async def judges(api, *arguments, stdin=""):
    environment = {"MODELYARD_URL": f"http://127.0.0.1:{api.settings.port}", "MODELYARD_API_KEY": KEY}
    result = await asyncio.to_thread(CliRunner().invoke, app, ["judges", *map(str, arguments)], stdin, environment)
    assert result.exit_code == 0, (result.output, result.exception)
    return result.stdout


async def test_the_commands_add_measure_list_and_remove_a_judge(api, service):
    await judges(api, "add", "mine", "--url", service.url, "--model", "m", "--max-calls", 50, stdin="sk-piped\n")
    rows = ["prompt,left,right,winner", *["q,good,bad,left"] * 7, "q,good,bad,right", "q,bad,worse,left", "q,x,x,tie"]
    report = (await judges(api, "check", "mine", "-", stdin="\n".join(rows))).splitlines()
    figures = [line.rpartition("  ")[2] for line in report]
    assert figures == ["8 of 10", "9 of 10", "8 of 10", "8 of 10", "9 of 10", "44% (50% is no preference)", "0 of 20"]
    assert set(service.keys) == {"Bearer sk-piped"}
    assert "of 50" in await judges(api, "list")
    await judges(api, "remove", "mine")
    assert [one["name"] for one in json.loads(await judges(api, "list", "--json"))] == ["outside"]


@pytest.mark.slow
async def test_replaying_gpt4_on_llmbar_gives_the_published_figures(outside_data, api, service):
    file, recorded = outside_data / "judging" / "llmbar-natural.jsonl", {}
    for row in map(json.loads, file.read_text().splitlines()):
        left, right = row["left"].strip(), row["right"].strip()
        recorded[left, right] = "A" if row["gpt4"] == "left" else "B"
        recorded[right, left] = "B" if row["gpt4_swapped"] == "left" else "A"
    service.answer = lambda request: completion(recorded[replies_in(request)])
    report = json.loads(await judges(api, "check", "outside", file, "--json"))
    keys = ("pairs", "right_as_given", "right_swapped", "orders_agree", "unreadable_verdicts")
    assert [report[key] for key in keys] == [100, 95, 96, 95, 0]
