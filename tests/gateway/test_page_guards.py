"""What keeps the pages from misleading a person, or from doing what the person did not mean."""

import html
import re

from modelyard.domain.arena.battles import Battle
from modelyard.domain.submissions import events as ev
from modelyard_gateway.web.rendering import STATIC
from tests.gateway.test_pages import new_key, signed_in
from tests.support import samples
from tests.support.waiting import eventually


def words_on(browser):
    return " ".join(html.unescape(re.sub("<.*?>", " ", browser.text)).split())


async def test_ending_a_model_asks_first_and_its_record_and_page_say_who_and_why(api, installation):
    for event in (samples.submitted(developer_uid="owner"), *samples.serving()[1:]):
        await installation.broker.events.append("a", event)
    await api.ok("PUT", "/aliases/prod", {"submission_id": "a"})
    async with signed_in(api, (await new_key(api, "owner"))["key"]) as browser:
        await browser.call("GET", "/ui/models/a")
        assert re.findall('method="post" action="(.*?)"', browser.text) == ["/ui/sign-out", "/ui/models/a/fidelity"]
        await browser.call("GET", "/ui/models/prod/deactivate")
        assert 'action="/ui/models/a/deactivate"' in browser.text
        assert "the alias prod will get errors" in browser.text
        assert (await api.ok("GET", "/models/a"))["status"] == "deployed"

        await browser.post("/ui/models/a/deactivate", reason="It <b>rambles</b>.")
        await api.ok("POST", "/models/a/teardown?reason=We need the GPU.")
        record = await api.ok("GET", "/models/a")
        assert (record["deactivated_by"], record["deactivation_reason"]) == ("owner", "It <b>rambles</b>.")
        assert (record["torn_down_by"], record["teardown_reason"]) == ("admin", "We need the GPU.")
        await installation.broker.events.append("a", ev.TornDown())
        await browser.call("GET", "/ui/models/a")
        told = r"Deactivated by owner .*? It <b>rambles</b>\. Torn down by admin .*? We need the GPU\."
        assert re.search(told, words_on(browser))


async def test_the_system_page_names_each_missing_service_and_counts_the_battles_that_wait(api, installation):
    battles = installation.broker.battles
    async with signed_in(api) as browser:

        async def backlog():
            await browser.call("GET", "/ui/system")
            return re.search(r"arena \d of \d ready .*?\u2013 (\d+) (A battle)?", words_on(browser)).groups()

        assert await backlog() == ("0", None)
        for service in ("uploader", "deployer", "checker", "reaper", "arena", "evaluator"):
            assert f"No {service} is running" in browser.text
        for number in range(3):
            await battles.append(str(number), Battle("a", "b", "left"))
        assert await backlog() == ("3", "A battle")

        async def is_counted():
            return await backlog() == ("0", None)

        async with installation.services("arena", rating_interval=0.05):
            await eventually(is_counted)
            # One that is left out changes no rating, and is no backlog either.
            await installation.broker.js.publish("modelyard_battles.odd", b"[]")
            await eventually(is_counted)
        await battles.append("late", Battle("a", "b", "tie"))
        assert await backlog() == ("1", "A battle")


async def test_updates_have_a_rate_limit_of_their_own_and_signing_out_has_none(api):
    key = await api.ok("POST", "/keys", {"name": "slow", "quota": {"requests_per_minute": 2}})
    async with signed_in(api, key["key"]) as browser:
        assert 'name="requests-per-minute" content="2"' in browser.text
        update = {"X-Page-Update": "1", "X-CSRF-Token": browser.csrf}
        assert [await browser.call("GET", "/", headers=update) for _ in range(3)] == [200, 200, 429]
        assert await browser.post("/ui/preview") == 429
        assert await browser.post("/ui/submit", update) == 200
        assert await browser.call("GET", "/") == 429
        assert 1 <= int(browser.headers["Retry-After"]) <= 30
        assert (await browser.call("GET", "/ui/session"), browser.csrf in browser.text) == (200, True)
        for _ in ("signed in", "signed out already"):
            assert (await browser.post("/ui/sign-out"), browser.headers["Location"]) == (303, "/ui/sign-in")
        assert await browser.call("GET", "/ui/session", headers=update) == 401


async def test_an_export_without_a_session_leads_to_signing_in_and_back_to_its_page(api):
    # With this attribute, a browser saves whatever comes back, such as the page for signing in.
    templates = STATIC.with_name("templates").iterdir()
    assert [file.name for file in templates if re.search(r"<a [^>]*\sdownload\b", file.read_text())] == []
    async with signed_in(api) as browser:
        await browser.post("/ui/sign-out")
        for export, page in (
            ("leaderboard.csv?live=true", "leaderboard%3Flive%3Dtrue"),
            ("evaluations/e/export", "evaluations%2Fe"),
        ):
            await browser.call("GET", f"/ui/{export}")
            assert browser.headers["Location"] == f"/ui/sign-in?next=%2Fui%2F{page}"


async def test_an_address_that_leads_nowhere_gives_a_page_that_says_so(api, installation):
    await installation.broker.events.append("a", samples.submitted(imported=True))
    async with signed_in(api) as browser:
        for path in ("/ui", "/ui/"):
            assert (await browser.call("GET", path), browser.headers["Location"]) == (303, "/")
        for path in ("/ui/leaderboard?offset=50", "/ui/evaluations?offset=50", "/?before=1"):
            await browser.call("GET", path)
            assert ("past the end" in browser.text, " yet" in words_on(browser)) == (True, False), path
        typed = {"Sec-Fetch-Dest": "document"}
        for path in ("/ui/nothing", "/nothing", "/ui/sign-out"):
            await browser.call("GET", path, headers=typed)
            assert "There is no page at this address." in browser.text, path
        await browser.call("GET", "/ui/models/nothing", headers=typed)
        assert "There is no submission" in browser.text
    assert await api.refused("GET", "/nothing") == (404, "not_found")
