"""Finding submissions again and telling them apart, through the API, the commands and the pages."""

import asyncio
import csv
import html
import io
import json
import re

import pytest
from typer.testing import CliRunner

from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams
from modelyard_cli.main import app
from tests.gateway.test_pages import new_key, signed_in
from tests.support import samples
from tests.support.installation import KEY


async def command(api, *arguments, status=0):
    environment = {"MODELYARD_URL": f"http://127.0.0.1:{api.settings.port}", "MODELYARD_API_KEY": KEY}
    result = await asyncio.to_thread(CliRunner().invoke, app, list(map(str, arguments)), None, environment)
    assert result.exit_code == status, (result.output, result.exception)
    return result.stdout


async def stored(installation, name, found=None, **asked):
    submitted = samples.submitted(**asked)
    uploaded = samples.uploaded(**{"generation_params": submitted.generation_params} | (found or {}))
    for event in (submitted, uploaded, samples.deployed(), samples.checked()):
        await installation.broker.events.append(name, event)


def words_in(page):
    return " ".join(html.unescape(re.sub("<.*?>", "", page)).split())


def link_in(page, pattern):
    return html.unescape(re.search(f'href="([^"]+)"{pattern}', page)[1]).partition("#")[0]


async def test_a_search_takes_words_in_any_order_and_case_and_a_hub_url(api):
    first, second = [await api.submit(model_repo="acme/tiny", tags={"lr": lr}) for lr in ("1e-4", "2E-3")]
    longer = await api.submit(model_repo="acme/tiny-2", model_name="Straße 50%")
    searches = {
        "tiny v2": [second],
        " V1  TINY ": [longer, first],
        "https://huggingface.co/Acme/tiny": [second, first],
        "hf.co/acme/tiny/tree/main?x=1 v1": [first],
        "Admin": [longer, second, first],
        "lr=2e-3": [second],
        "STRASSE %": [longer],
        "tiny v3": [],
    }
    async with signed_in(api) as browser:
        for search, expected in searches.items():
            assert list(await api.ok("GET", "/models/", params={"search": search})) == expected, search
            await browser.call("GET", "/", params={"search": search, "owner": "Admin"})
            assert re.findall(r'class="id" href="/ui/models/(.+?)"', browser.text) == expected, search
    assert list(await api.ok("GET", "/models/?model_repo=https://huggingface.co/acme/tiny-2")) == [longer]


async def test_tags_filter_every_list_and_never_find_anothers_private_model(api, installation):
    await stored(installation, "a", tags={"lr": "2e-3", "seed": "1"}, generation_params={"temperature": 0.5})
    await stored(installation, "b", tags={"lr": "2e-30", "note": "x seed=1"}, model_name="second")
    await stored(installation, "c", tags={"lr": "2e-3", "best": ""}, private=True, developer_uid="owner")
    for query, expected in {"lr=2e-3": "ca", "lr": "cba", "lr=2e-3&tag=seed=1": "a", "seed": "a", "best=": "c"}.items():
        for path in ("/models/", "/leaderboard"):
            assert "".join(await api.ok("GET", f"{path}?tag={query}")) == expected, (path, query)
    assert await api.refused("GET", "/leaderboard?tag==1") == (422, "invalid_request")
    await api.ok("GET", "/leaderboard?tag=lr&tag=lr=2e-3&limit=1")
    assert list(await api.ok("GET", re.search("(/leaderboard.*)>", api.headers["Link"])[1])) == ["a"]

    for name, role, expected in (("owner", "developer", "ca"), ("other", "developer", "a"), ("owner", "app", "a")):
        async with signed_in(api, (await new_key(api, name, role))["key"]) as browser:
            await browser.call("GET", "/ui/leaderboard")
            assert ("best" in re.findall('class="tag".*>(.+)</a>', browser.text)) == ("c" in expected)
            await browser.call("GET", "/ui/leaderboard?tag=lr&tag=lr%3D2e-3")
            await browser.call("GET", link_in(browser.text, ">Export CSV"))
            rows = list(csv.DictReader(io.StringIO(browser.text.removeprefix("\ufeff"))))
            assert "".join(row["submission_id"] for row in rows) == expected
            assert json.loads(rows[-1]["tags"]) == {"lr": "2e-3", "seed": "1"}

    async with signed_in(api) as browser:
        for path in ("/", "/ui/leaderboard"):
            await browser.call("GET", f"{path}?tag=lr%3D2e-3")
            assert re.search("lr=2e-3 best temperature=1.0 .* lr=2e-3 seed=1 temperature=0.5 ", words_in(browser.text))
            assert link_in(browser.text, ' title="seed=1"') == f"{path}?tag=lr%3D2e-3&tag=seed%3D1"
    for name in ("list", "leaderboard"):
        heading, *lines = (await command(api, name, "--tag", "lr")).splitlines()
        assert re.search("NAME +TAGS +DIFFERS IN", heading)
        assert re.search("second +lr=2e-30 note=x seed=1 +temperature=1.0", lines[1])
        assert list(json.loads(await command(api, name, "--tag", "lr", "--tag", "seed=1", "--json"))) == ["a"]
    assert await command(api, "resubmit", "--tagged", "seed", "--tag", "seed=2") == "a -> owner-model_v1\n"
    assert (await api.ok("GET", "/models/owner-model_v1"))["tags"] == {"lr": "2e-3", "seed": "2"}


async def test_checkpoints_of_different_runs_have_names_and_versions_of_their_own(api, tmp_path, monkeypatch):
    folders = [f"{tmp_path}/{run}/checkpoint-500" for run in ("support", "sales", "Support")]
    names = [await api.submit(model_repo=folder) for folder in (*folders, f"{folders[0]}/")]
    assert names == [f"local-checkpoint-500_v{number}" for number in (1, 2, 3, 4)]
    records = await api.ok("GET", "/models/?records=true")
    runs = [records[name]["model_name"].removesuffix("/checkpoint-500") for name in names]
    assert runs == ["support", "sales", "Support", "support"]
    async with signed_in(api) as browser:
        for name, versions in ((names[0], [names[3], names[0]]), (names[1], [])):
            await browser.call("GET", f"/ui/models/{name}")
            assert re.findall(r'class="id" href="/ui/models/(.+?)"', browser.text) == versions
    monkeypatch.chdir(tmp_path)
    assert list(json.loads(await command(api, "list", "--repo", "./sales/checkpoint-500", "--json"))) == [names[1]]


async def test_versions_compare_resolved_recipes_and_go_back_to_the_first(api, installation):
    await stored(installation, "m1", {"generation_params": GenerationParams(stopping_words=["[INST]"])})
    for number in range(2, 52):
        await installation.broker.events.append(f"m{number}", samples.submitted())
    await stored(installation, "hidden", private=True, generation_params={"top_k": 7})
    await stored(installation, "m52")
    await stored(installation, "m53")

    def rows():
        table = browser.text.partition('class="versions')[2].partition("</table>")[0]
        return [words_in(row.partition(">")[2]) for row in table.split("<tr")[2:]]

    async with signed_in(api, (await new_key(api, "dev"))["key"]) as browser:
        await browser.call("GET", "/ui/models/m53")
        assert [row.split()[0] for row in rows()] == [f"m{number}" for number in range(53, 3, -1)]
        assert ["Nothing" in row for row in rows()] == [True] + [False] * 49
        assert 'stopping_words ["[INST]"] → ["\\n"]' in rows()[1]
        assert "top_k" not in " ".join(rows())
        for path in (link_in(browser.text, ' rel="next"'), "/ui/models/m2"):
            await browser.call("GET", path)
            assert [row.split()[0] for row in rows()] == ["m3", "m2", "m1"]
            assert "The first" in rows()[2]


@pytest.mark.slow
async def test_a_comparison_has_the_differences_the_figures_and_whichever_replies_can_be_had(
    api, installation, key_for
):
    installation.orders.give("a", "say", "<b>yes</b>")
    async with installation.services("deployer"), signed_in(api) as browser:
        await installation.serve("a", asked={"tags": {"lr": "1"}})
        await installation.upload("b", asked={"private": True}, generation_params=GenerationParams(top_k=7))
        await installation.event("b", ev.Deployed)
        for event in (samples.checked(), ev.Profiled(throughput_3p7s=2.5, target_latency=3.7), ev.Scored()):
            await installation.broker.events.append("b", event)
        await api.ok("PUT", "/aliases/prod", {"submission_id": "a"})

        compared = json.loads(await command(api, "compare", "prod", "b", "Is it?", "--json"))
        assert {"field": "top_k", "left": 40, "right": 7} in compared["differences"]
        throughput = {"name": "Throughput", "left": None, "right": "2.5 requests/s at 3.7 s", "note": None}
        assert throughput in compared["figures"]
        replies = [compared[side]["reply"] for side in ("left", "right")]
        assert [(one["submission_id"], "Is it?" in one["model_input"]) for one in replies] == [("a", True), ("b", True)]
        assert (await api.ok("POST", "/models/compare", {"left": "a", "right": "b"}))["left"]["reply"] is None
        stranger = await key_for("stranger")
        assert await api.refused("POST", "/models/compare", {"left": "a", "right": "b"}, **stranger) == (
            404,
            "not_found",
        )

        pending = await api.submit(generation_params={"top_p": 0.5})
        printed = await command(api, "compare", "a", pending)
        for line in (
            "Tags +lr=1",
            "top_p +1.0 +0.5",
            "is not prepared yet",
            "a:\n  <b>yes</b>",
            "No reply: .* is pending",
        ):
            assert re.search(line, printed), printed
        assert "yes" not in await command(api, "compare", "a", "b", "--no-replies")

        assert await browser.post(f"/ui/compare?left=prod&right={pending}", message="Is it?") == 200
        assert re.search("top_p1.00.5 .* <b>yes</b> .* is pending, so it takes no chats", words_in(browser.text))
        assert await browser.call("GET", "/ui/compare?left=a&right=absent") == 404
        assert "There is no submission 'absent'" in words_in(browser.text)


async def test_figures_that_were_not_measured_alike_say_so(api, installation):
    await stored(installation, "a")
    await installation.broker.events.append("a", ev.Profiled(throughput_3p7s=2))
    await installation.broker.events.append("old", samples.submitted(imported=True, past={"throughput_3p7s": 3}))
    printed = await command(api, "compare", "a", "old", "--no-replies")
    assert re.search(r"Throughput \(1\) +2 requests/s at 3.7 s +3 requests/s", printed)
    assert "(1) They were measured on different engines" in printed
    assert "old is imported history" in printed
