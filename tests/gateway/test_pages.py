"""The pages' sessions, roles and forms, without a browser. tests/e2e/test_pages.py has one."""

import ast
import csv
import io
import re
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path

import aiohttp
from hypothesis import given
from hypothesis import strategies as st
from pydantic import SecretStr

import modelyard_gateway
from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.state import fold
from modelyard_gateway.http.spreadsheets import as_csv
from modelyard_gateway.web.history import timeline_of
from tests.support import samples
from tests.support.buckets import Buckets
from tests.support.installation import KEY
from tests.support.ports import held_port
from tests.support.waiting import eventually


class Browser:
    def __init__(self, session):
        self.session, self.csrf = session, ""

    async def call(self, method, path, **options):
        async with self.session.request(method, path, allow_redirects=False, **options) as answer:
            self.headers, self.text = answer.headers, await answer.text()
            return answer.status

    async def post(self, path, headers=None, **fields):
        return await self.call("POST", path, data={"csrf": self.csrf} | fields, headers=headers)


@asynccontextmanager
async def signed_in(api, key=KEY):
    url, jar = f"http://127.0.0.1:{api.settings.port}", aiohttp.CookieJar(unsafe=True)
    async with aiohttp.ClientSession(url, cookie_jar=jar) as session:
        browser = Browser(session)
        assert await browser.post("/ui/sign-in", key=key, next="//elsewhere.example") == 303
        assert browser.headers["Location"] == "/"
        assert {"HttpOnly", "SameSite=lax"} <= set(browser.headers["Set-Cookie"].split("; "))
        await browser.call("GET", "/ui/leaderboard")
        browser.csrf = re.search('name="csrf" content="(.+?)"', browser.text)[1]
        yield browser


async def new_key(api, name, role="developer"):
    return await api.ok("POST", "/keys", {"name": name, "role": role})


async def test_a_cookie_opens_no_route_of_the_api_and_changes_need_the_pages_token(api, installation):
    name = await api.submit()
    async with signed_in(api) as browser, signed_in(api) as other:
        assert "script-src 'self';" in browser.headers["Content-Security-Policy"]
        for action in ("deactivate", "teardown"):
            for method in ("GET", "POST"):
                assert (
                    await browser.call(method, f"/models/{name}/{action}", headers={"X-CSRF-Token": browser.csrf})
                    == 401
                )
            await browser.call("GET", f"/ui/models/{name}/{action}")
        posts = [f"models/{name}/{action}" for action in ("deactivate", "teardown", "resubmit", "chat")]
        for path in (*posts, "submit", "preview", "arena/chat", "arena/battles/1/vote", "sign-out"):
            for token in ("", other.csrf):
                assert await browser.post(f"/ui/{path}", csrf=token) == 403, path
            for header in ({"Sec-Fetch-Site": "same-site"}, {"Origin": "http://127.0.0.1:1"}):
                assert await browser.post(f"/ui/{path}", header) == 403, path
        assert await browser.post("/ui/sign-in", {"Sec-Fetch-Site": "cross-site"}, key=KEY) == 403
        assert await api.ok("GET", "/models/") == {name: "pending"}
        assert await browser.post(f"/ui/models/{name}/teardown") == 303
    await installation.event(name, ev.TeardownRequested)


async def test_a_session_ends_with_its_key_and_a_link_from_another_site_takes_a_click(api, installation):
    key = await new_key(api, "dev")
    async with signed_in(api, key["key"]) as developer, signed_in(api) as admin:
        await api.ok("DELETE", f"/keys/{key['key_id']}")
        assert await developer.call("GET", "/ui/leaderboard?live=true") == 303
        assert developer.headers["Location"] == "/ui/sign-in?next=%2Fui%2Fleaderboard%3Flive%3Dtrue"

        link = (await api.ok("POST", "/keys/me/link"))["path"]
        assert await developer.call("GET", link, headers={"Sec-Fetch-Site": "cross-site"}) == 200
        assert "Set-Cookie" not in developer.headers
        as_cookie = {"Cookie": f"modelyard_{installation.broker.installation}={link.partition('=')[2]}"}
        assert await Browser(api.session).call("GET", "/ui/system", headers=as_cookie) == 303
        assert await developer.post("/ui/sign-in", link=link.partition("=")[2]) == 303
        assert await developer.call("GET", "/ui/system") == 200

        port = held_port()
        async with (
            installation.services("gateway", port=port, admin_key=SecretStr("another")),
            aiohttp.ClientSession(f"http://127.0.0.1:{port}", cookie_jar=admin.session.cookie_jar) as session,
        ):
            assert await Browser(session).call("GET", "/ui/system") == 303


async def test_pages_follow_the_roles_of_the_api(api, installation):
    for name, private in (("open", False), ("closed", True)):
        asked = samples.submitted(developer_uid="owner", private=private, model_name=f"{name}-name")
        for event in (asked, *samples.serving()[1:]):
            await installation.broker.events.append(name, event)
    statuses = {
        "/": (200, 200, 303),
        "/ui/submit": (200, 200, 403),
        "/ui/leaderboard": (200, 200, 200),
        "/ui/leaderboard.csv": (200, 200, 200),
        "/ui/arena": (200, 200, 200),
        "/ui/cost": (200, 200, 403),
        "/ui/system": (403, 403, 403),
        "/ui/models/open": (200, 200, 403),
        "/ui/models/closed": (200, 404, 403),
        **{f"/ui/models/open/{part}": (200, 403, 403) for part in ("log", "resubmit", "teardown")},
    }
    for place, (name, role) in enumerate((("owner", "developer"), ("stranger", "developer"), ("site", "app"))):
        async with signed_in(api, (await new_key(api, name, role))["key"]) as browser:
            for path, expected in statuses.items():
                assert await browser.call("GET", path) == expected[place], (name, path)
                assert name == "owner" or "closed-name" not in browser.text
            for action in ("resubmit", "deactivate", "teardown") if place else ():
                assert await browser.post(f"/ui/models/open/{action}") == 403


async def test_the_system_page_has_faults_in_words_and_the_oldest_waiting_job(api, installation):
    first, _ = await api.submit(), await api.submit()
    await installation.upload("stored")
    async with installation.services("reaper", sweep_interval=0.05), signed_in(api) as browser:
        await eventually(lambda: Buckets(installation.broker).storage.get(SINGLE_ROW))
        async with installation.services("checker", s3_secret_key=SecretStr("wrong")):

            async def says_why():
                return await browser.call("GET", "/ui/system") == 200 and "store_denied" in browser.text

            await eventually(says_why)
    text = " ".join(re.sub("<.*?>", " ", browser.text).split())
    assert "The checker takes no work" in text
    assert "No uploader is running" in text
    assert f"uploader 0 of 0 ready 0 2 {first} upload, due for" in text
    assert "1 in the store" in text


async def test_the_list_and_the_leaderboard_page_and_sort(api, installation):
    for number in range(53):
        past = {"throughput_3p7s": number % 7 or None}
        await installation.broker.events.append(f"m{number}", samples.submitted(imported=True, past=past))

    def listed():
        return [int(number) for number in re.findall(r'href="/ui/models/m(\d+)"', browser.text)]

    async with signed_in(api) as browser:
        for path, rest in (("/?status=torndown", [2, 1, 0]), ("/ui/leaderboard?sort=throughput", [14, 7, 0])):
            await browser.call("GET", path)
            assert len(listed()) == 50
            await browser.call("GET", re.search('href="([^"]+)" rel="next"', browser.text)[1].replace("&amp;", "&"))
            assert listed() == rest
        await browser.call("GET", "/ui/leaderboard?sort=throughput&ascending=true")
        assert listed()[:2] == [50, 43]


def test_a_timeline_has_each_steps_time_and_where_it_ended():
    log = samples.log_of(samples.submitted(), samples.uploaded(), ev.Failed(), ev.TeardownRequested())
    log = [one._replace(timestamp=one.timestamp + timedelta(seconds=one.sequence**2)) for one in log]
    steps = timeline_of(fold("a", log), samples.MOMENT + timedelta(seconds=20))
    assert [step for step in steps if step.outcome != "ahead"] == [
        ("Prepare", "done", 3),
        ("Deploy", "failed", 5),
        ("Tear down", "running", 4),
    ]


@given(st.text('=+-@\t\r\n ";,a1\uff1d'), st.sampled_from(",;\t"))
def test_no_exported_cell_can_become_a_formula_whatever_the_separator(text, separator):
    file = as_csv([["a", text, -1.5]])
    cells = [cell.lstrip() for row in csv.reader(io.StringIO(file, newline=""), delimiter=separator) for cell in row]
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@\uff1d")) and cell != "-1.5"]
    assert next(csv.reader(io.StringIO(file, newline="")))[1].replace("'", "") == text


async def test_an_admin_rolls_an_alias_back_from_its_models_page_and_only_as_shown(api, installation):
    for name in ("good", "bad"):
        for event in samples.serving():
            await installation.broker.events.append(name, event)
        await api.ok("PUT", "/aliases/prod", {"submission_id": name})
    developer = await new_key(api, "team")
    async with signed_in(api) as admin, signed_in(api, developer["key"]) as other:
        for browser in (admin, other):
            assert await browser.call("GET", "/ui/models/bad") == 200
            assert ("History of prod" in browser.text, "Roll back" in browser.text) == (True, browser is admin)
        assert await other.post("/ui/models/prod/rollback", previous="good") == 403
        assert await admin.call("GET", "/ui/models/prod/rollback") == 200
        assert 'name="previous" value="good"' in admin.text
        # The second is a form that was sent twice.
        assert [await admin.post("/ui/models/prod/rollback", previous="good") for _ in range(2)] == [303, 409]
    assert await api.ok("GET", "/aliases") == {"prod": "good"}


async def test_a_lower_bound_and_the_interval_of_a_perfect_score_are_shown(api, installation):
    level = ev.LatencyLevel(batch_size=64, throughput=12.509, latency_mean=2, latency_p50=2, latency_p90=2)
    perfect = ev.Scored(family_friendly_score=1, family_friendly_standard_error=0, family_friendly_replies=9)
    profiles = {"fast": ev.Profiled(latencies=[level], target_latency=3.7), "slow": ev.Profiled(throughput_3p7s=2)}
    for name, profile in profiles.items():
        for event in (*samples.serving()[:4], profile, perfect):
            await installation.broker.events.append(name, event)
    async with signed_in(api) as browser:
        await browser.call("GET", "/ui/models/fast")
        assert ("≥\N{NO-BREAK SPACE}12.5" in browser.text, "95% interval 70% to 100%" in browser.text) == (True, True)
        await browser.call("GET", "/ui/leaderboard?sort=throughput")
        assert re.search("≥\N{NO-BREAK SPACE}12.5.*/ui/models/slow", browser.text, re.DOTALL)


async def test_errors_on_pages_name_no_flag_header_or_type(api):
    name = await api.submit()
    async with signed_in(api) as browser:
        await browser.call("GET", "/?status=lost")
        texts = [browser.text]
        assert "status: Input should be" in browser.text
        await browser.post(f"/ui/models/{name}/resubmit", model_repo="owner/model", same_revision="on")
        texts.append(browser.text)
        assert "ended before its weights were recorded" in browser.text
    for text in texts:
        assert not re.search(r"literal\[|docs/reference| --\w", text)


def test_a_hint_that_a_page_can_show_has_a_flag_only_as_part_of_a_whole_command():
    sources = [file for file in Path(*modelyard_gateway.__path__).rglob("*.py") if "--" in file.read_text()]
    for file in sources:
        nodes = list(ast.walk(ast.parse(file.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        parts = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in set(nodes) - docstrings - parts:
            if isinstance(node, ast.Constant | ast.JoinedStr):
                assert not re.search(r"[ `]--[a-z]", re.sub("`modelyard [^`]*`", "", ast.unparse(node))), file
