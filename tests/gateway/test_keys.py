"""Roles, ownership and quotas."""

import asyncio
import json
import re
from contextlib import asynccontextmanager

import aiohttp

from modelyard.domain.submissions import events as ev
from tests.gateway.conftest import Api
from tests.support import samples
from tests.support.buckets import Buckets
from tests.support.installation import KEY
from tests.support.ports import held_port

HI = {"chat_history": [{"sender": "user", "message": "hi"}]}
MODEL = {"model_repo": "owner/model"}
AUDIENCES = {
    "nobody admin developer app": "GET /healthz, GET /readyz",
    "admin developer app": "POST /models/{}/chat, POST /v1/chat/completions, GET /v1/models, GET /v1/models/{}, "
    "POST /v1/completions, POST /models/preview, "
    "POST /arena/chat, POST /arena/battles/{}/vote, GET /leaderboard, GET /keys/me, POST /keys/me/link",
    "admin app": "POST /arena/battles",
    "admin developer": "POST /models/submit, POST /models/inspect, POST /models/{}/resubmit, POST /models/{}/scale, "
    "POST /models/{}/deactivate, GET /models/{}/deactivate, POST /models/{}/teardown, GET /models/{}/teardown, "
    "POST /judges/{}/verdicts, POST /models/compare, "
    "GET /datasets, PUT /datasets/{}, GET /datasets/{}, DELETE /datasets/{}, "
    "POST /models/find, POST /evaluations, GET /evaluations, GET /evaluations/{}, DELETE /evaluations/{}, "
    "POST /evaluations/{}/cancel, POST /evaluations/{}/keep, "
    "GET /evaluations/{}/pairs, GET /evaluations/{}/export, GET /evaluations/{}/ballot, POST /evaluations/{}/votes, "
    "GET /evaluations/{}/agreement, "
    "POST /models/{}/fidelity, GET /models/{}/fidelity, POST /models/{}/fidelity/cancel, "
    "GET /models/, GET /models/{}, GET /models/{}/events, GET /models/{}/flagged, GET /aliases, "
    "GET /aliases/{}/history, GET /engines, GET /cost",
    "admin": "POST /models/import, POST /models/{}/pin, PUT /aliases/{}, DELETE /aliases/{}, POST /arena/retire, "
    "POST /aliases/{}/rollback, GET /judges, PUT /judges/{}, DELETE /judges/{}, "
    "POST /keys, GET /keys, PUT /keys/{}/quota, DELETE /keys/{}, GET /workers, POST /sweep, GET /credentials, "
    "PUT /credentials/{}, DELETE /credentials/{}, GET /engines/{}, POST /engines/{}/sleep",
}


@asynccontextmanager
async def another_gateway(installation):
    port = held_port()
    async with (
        installation.services("gateway", port=port, home=installation.settings.home / "other") as [gateway],
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session,
    ):
        yield Api(session, gateway.settings)


async def test_each_route_admits_exactly_its_roles(api, key_for):
    expected = {route: roles.split() for roles, routes in AUDIENCES.items() for route in routes.split(", ")}
    paths = (await api.ok("GET", "/openapi.json"))["paths"]
    documented = {
        f"{method.upper()} {re.sub(r'{.*?}', '{}', path)}": operation.get("x-roles", expected["GET /healthz"])
        for path in paths
        for method, operation in paths[path].items()
    }
    assert documented == expected
    keys = {role: await key_for(f"an-{role}", role) for role in ("admin", "developer", "app")}
    wrong_secret = keys["admin"]["headers"]["Authorization"][:-5] + "aaaaa"
    for route, roles in expected.items():
        method, path = route.replace("{}", "a").split()
        for role, options in keys.items():
            status, _ = await api.call(method, path, **options)
            assert (status != 401, status != 403) == (True, role in roles), (route, role)
        for header in ("", "Bearer wrong", KEY, wrong_secret):
            status, _ = await api.call(method, path, headers={"Authorization": header})
            assert status == (200 if "nobody" in roles else 401), route


async def test_a_key_is_stored_hashed_and_revoked_at_once_on_every_gateway(api, installation):
    created = await api.ok("POST", "/keys", {"name": "dev"})
    secret = created.pop("key")
    bearer = {"headers": {"Authorization": f"Bearer {secret}"}}
    row = await installation.broker.js.get_last_msg("KV_modelyard_keys", f"$KV.modelyard_keys.{created['key_id']}")
    assert secret[-20:].encode() not in row.data
    assert await api.ok("GET", "/keys") == [created]
    for name in (" admin", "\u00a0"):
        assert await api.refused("POST", "/keys", {"name": name}) == (422, "invalid_request")
    async with another_gateway(installation) as other:
        assert await other.ok("GET", "/keys/me", **bearer) == created
        assert await other.ok("GET", "/leaderboard", headers={"developer_key": secret}) == {}
        assert await other.refused("GET", "/models/", headers={"developer_key": secret}) == (401, "unauthorized")
        assert (await api.ok("DELETE", f"/keys/{created['key_id']}"))["revoked"]
        for gateway in (other, api):
            assert await gateway.refused("GET", "/keys/me", **bearer) == (401, "unauthorized")


async def test_developers_change_only_their_own_and_read_only_their_own_logs(api, installation, key_for):
    owner, stranger = await key_for("owner"), await key_for("stranger")
    claim = MODEL | {"developer_uid": "admin", "status": "deployed"}
    name = (await api.ok("POST", "/models/submit", claim, **owner))["submission_id"]
    installation.broker.journal.write(name, "INFO", "a line")
    await installation.broker.journal.flush()
    records = [await api.ok("GET", f"/models/{name}", **options) for options in (owner, stranger, {})]
    assert [(one["developer_uid"], len(one["logs"])) for one in records] == [("owner", 1), ("owner", 0), ("owner", 1)]
    for action in ("deactivate", "teardown", "resubmit", "scale"):
        assert await api.refused("POST", f"/models/{name}/{action}", {"replicas": 2}, **stranger) == (403, "forbidden")
    for action in ("deactivate", "teardown", "events", "flagged"):
        assert await api.refused("GET", f"/models/{name}/{action}", **stranger) == (403, "forbidden")
    for kept in ({"alias": "prod"}, {"engine_args": ["--enforce-eager"]}, {"hardware": "H100"}):
        assert await api.refused("POST", "/models/submit", MODEL | kept, **owner) == (403, "forbidden")
    assert await api.refused("POST", "/models/inspect?manifest=true", MODEL, **owner) == (403, "forbidden")

    assert await api.ok("GET", "/models/", **stranger) == {}
    assert await api.ok("GET", "/models/?everyones=true&search=OWNER/mo", **stranger) == {name: "pending"}
    again = (await api.ok("POST", f"/models/{name}/resubmit"))["submission_id"]
    assert list(await api.ok("GET", "/models/", **owner)) == [again, name]
    await api.ok("POST", f"/models/{name}/teardown", **owner)
    assert (await installation.event(name, ev.TeardownRequested)).by == "owner"


async def test_a_private_model_is_its_owners_and_shows_only_figures_on_the_leaderboard(api, installation, key_for):
    owner, stranger, app = await key_for("owner"), await key_for("stranger"), await key_for("site", "app")
    asked = {"developer_uid": "owner", "model_repo": "owner/secret-sauce"}
    async with installation.services("deployer"):
        await installation.serve("hidden", asked=asked, private=True)
        await installation.serve("shown", asked=asked | {"model_repo": "owner/open", "private": False}, private=True)
        await installation.serve("judge", asked=asked | {"private": True}, kind="scorer")
        await api.ok("PUT", "/aliases/prod", {"submission_id": "hidden"})
        for options in (owner, app):
            await api.ok("POST", "/models/hidden/chat", HI, **options)
        await api.ok("POST", "/models/shown/chat", HI, **stranger)
        for route in ("GET ", "GET /events", "POST /chat", "POST /resubmit", "POST /teardown"):
            for name in ("hidden", "prod"):
                method, rest = route.split(" ")
                assert await api.refused(method, f"/models/{name}{rest}", **stranger) == (404, "not_found")
        completion = {"model": "hidden", "messages": [{"role": "user", "content": "hi"}]}
        assert await api.refused("POST", "/v1/chat/completions", completion, **stranger) == (404, "not_found")
        text = {"model": "hidden", "prompt": "hi"}
        assert await api.refused("POST", "/v1/completions", text, **stranger) == (404, "not_found")
    judged = MODEL | {"reward_model": "judge"}
    assert await api.refused("POST", "/models/submit", judged, **stranger) == (422, "scorer_not_found")
    await api.ok("POST", "/models/submit", judged | {"hf_auth_token": "hf_secret"}, **owner)
    assert [card["id"] for card in (await api.ok("GET", "/v1/models", **stranger))["data"]] == ["shown"]
    assert await api.ok("GET", "/aliases", **stranger) == {}
    assert list(await api.ok("GET", "/models/?developer_uid=owner", **stranger)) == ["shown"]
    for options, sees_repo in ((stranger, False), (app, False), (owner, True)):
        board = await api.ok("GET", "/leaderboard", **options)
        assert (board["hidden"]["model_size"], "secret-sauce" in json.dumps(board)) == ("135M", sees_repo)


async def test_the_quota_of_live_submissions_holds_across_gateways_and_counts_replicas(api, installation, key_for):
    limited = await key_for("dev", max_live=3, max_parameters=10**9)
    async with another_gateway(installation) as other:
        answers = await asyncio.gather(
            *(one.call("POST", "/models/submit", MODEL, **limited) for one in [api, other] * 4)
        )
    names = sorted(answer["submission_id"] for status, answer in answers if status == 200)
    [refusal] = {(status, answer["error"]["code"]) for status, answer in answers if status != 200}
    assert (len(names), refusal) == (3, (403, "quota_exceeded"))
    assert (await installation.event(names[0], ev.Submitted)).max_parameters == 10**9
    assert await api.refused("POST", f"/models/{names[0]}/resubmit", **limited) == refusal
    assert await api.refused("POST", f"/models/{names[0]}/scale", {"replicas": 2}, **limited) == refusal

    await installation.broker.events.append(names[1], ev.Failed())
    assert await api.refused("POST", "/models/submit", MODEL | {"replicas": 2}, **limited) == refusal
    await api.ok("POST", f"/models/{names[0]}/scale", {"replicas": 2}, **limited)
    assert await api.refused("POST", "/models/submit", MODEL, **await key_for("dev", max_live=3)) == refusal
    await api.ok("PUT", f"/keys/{(await api.ok('GET', '/keys/me', **limited))['key_id']}/quota", {"max_live": 1})
    await api.ok("POST", f"/models/{names[0]}/scale", {"replicas": 1}, **limited)


async def test_a_keys_rate_is_shared_by_the_gateways(api, installation, key_for):
    limited, free = await key_for("dev", requests_per_minute=2), await key_for("dev")
    async with another_gateway(installation) as other:
        for gateway in (api, other):
            await gateway.ok("GET", "/keys/me", **limited)
        for gateway in (api, other):
            await gateway.ok("GET", "/keys/me", **free)
            assert await gateway.refused("GET", "/keys/me", **limited) == (429, "rate_limited")
            assert 1 <= int(gateway.headers["Retry-After"]) <= 30


async def test_an_idempotency_key_gives_one_submission_however_often_it_is_sent(api, installation, key_for):
    def once(options, key="try 1"):
        return {"headers": options["headers"] | {"Idempotency-Key": key}}

    free, full = await key_for("free"), await key_for("full", max_live=1)
    async with another_gateway(installation) as other:
        calls = (one.ok("POST", "/models/submit", MODEL, **once(free)) for one in [api, other] * 4)
        assert {answer["submission_id"] for answer in await asyncio.gather(*calls)} == {"owner-model_v1"}
    for _ in range(2):
        assert await api.ok("POST", "/models/submit", MODEL, **once(full)) == {"submission_id": "owner-model_v2"}
        again = await api.ok("POST", "/models/owner-model_v1/resubmit", **once(free, "try 2"))
        assert again == {"submission_id": "owner-model_v3"}
    reused = await api.refused("POST", "/models/submit", {"model_repo": "a/b"}, **once(free))
    assert (reused, len(await api.ok("GET", "/models/"))) == ((422, "idempotency_key_reused"), 3)
    await installation.broker.events.append("owner-model_v1", samples.uploaded())
    assert await api.ok("POST", "/models/submit", MODEL, **once(free)) == {"submission_id": "owner-model_v1"}


async def test_a_resubmit_passes_on_neither_an_admins_token_nor_another_repos_publicity(api, installation, key_for):
    async def after(name, changes, **options):
        again = (await api.ok("POST", f"/models/{name}/resubmit", changes, **options))["submission_id"]
        state = await installation.broker.events.state(again)
        return (
            again,
            state.is_private,
            bool(await Buckets(installation.broker).tokens.get(state.require(ev.Submitted).request_id)),
        )

    owner = await key_for("owner")
    first = (await api.ok("POST", "/models/submit", MODEL | {"private": False}, **owner))["submission_id"]
    lent, is_private, has_token = await after(first, {"hf_auth_token": "hf_admins"})
    assert (is_private, has_token) == (False, True)
    assert (await after(lent, {"reward_repo": "other/secret"}, **owner))[2] is False
    assert (await after(lent, {}))[2] is True
    assert (await after(first, {"model_repo": "owner/secret", "hf_auth_token": "hf_own"}, **owner))[1:] == (True, True)


async def test_the_quota_counts_scorers_that_are_to_come_and_engines_in_their_grace_period(api, key_for):
    limited, judged = await key_for("dev", max_live=3), MODEL | {"reward_repo": "owner/judge"}
    name = (await api.ok("POST", "/models/submit", judged, **limited))["submission_id"]
    assert (await api.refused("POST", "/models/submit", MODEL | {"reward_repo": "a/b"}, **limited))[0] == 403
    await api.ok("POST", "/models/submit", judged, **limited)
    await api.ok("POST", f"/models/{name}/deactivate", **limited)
    assert (await api.refused("POST", "/models/submit", MODEL, **limited))[0] == 403
    await api.ok("POST", f"/models/{name}/teardown", **limited)
    await api.ok("POST", "/models/submit", MODEL, **limited)
