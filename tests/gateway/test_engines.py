"""The list of engines and the cost report, from rows as the deployer writes them."""

import re
import time
from datetime import UTC, datetime

import pytest
from prometheus_client import REGISTRY

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.buckets.rows import Endpoints, LastUse
from modelyard.domain.engines.cost import Amount, Cost, Span
from modelyard.domain.engines.engine import Engine, Setup, User
from modelyard.domain.engines.ledger import Ledger, Reservation
from modelyard.domain.engines.sizing import GIB, Device, Hardware, Need
from tests.gateway.test_pages import signed_in
from tests.support import samples
from tests.support.ports import held_port
from tests.support.waiting import eventually

GPUS = [Device(id=name, name="H100", memory=70 * GIB, total_memory=80 * GIB) for name in "01"]


async def add_submissions(installation, **asked):
    for name, fields in asked.items():
        for event in (samples.submitted(**fields), *samples.serving()[1:]):
            await installation.broker.events.append(name, event)


async def add_engine(installation, name, users, **fields):
    users = [User(submission_id=user, owner=owner) for user, owner in users.items()]
    setup = Setup.exactly(samples.submitted(), samples.uploaded())
    await installation.buckets.engines.put(name, Engine(engine_id=name, setup=setup, users=users, since=0, **fields))


def reserved(name, devices, **fields):
    replicas = len(devices or [None])
    return Reservation(
        engine_id=name, need=Need(1, 10 * GIB, GIB), replicas=replicas, since=0, devices=devices, **fields
    )


def words(page):
    return " ".join(re.sub("<.*?>", " ", page).split())


async def test_engines_are_listed_with_their_room_and_users(api, installation):
    buckets = installation.buckets
    await add_submissions(installation, **{name: {} for name in ("a", "b", "dozing", "gone", "old", "pods", "queued")})
    await add_engine(installation, "left", {"a": "admin", "b": "admin"}, answered=["http://engine"])
    await add_engine(installation, "dozing", {"dozing": "admin"}, phase="stopping")
    await add_engine(installation, "gone", {"gone": "admin"}, phase="condemned")
    await add_engine(installation, "pods", {"pods": "admin"}, is_dedicated=True)
    await add_engine(installation, "queued", {"queued": "admin"})
    await buckets.hardware.put(SINGLE_ROW, Hardware(engine="vllm", devices=GPUS))
    reservations = [reserved(name, [["0"]]) for name in ("dozing", "gone", "old")]
    reservations += [reserved("left", [["0"], ["1"], ["1"]]), reserved("pods", [["0"]] * 2, node="L4")]
    await buckets.ledger.put(SINGLE_ROW, Ledger(reservations=[*reservations, reserved("queued", None)]))
    await buckets.endpoints.put("old", Endpoints(urls=["http://old"]))
    await buckets.last_use.put("a", LastUse(at=60))
    await buckets.last_use.put("b", LastUse(at=30, in_battle_at=120))

    engines = {one["engine_id"]: one for one in await api.ok("GET", "/engines")}
    assert {
        name: (one["state"], one["waits_for_room"], one["replicas"], one["memory_bytes"] / GIB, one["devices"])
        for name, one in engines.items()
    } == {
        "left": ("awake", False, 3, 30, {"H100": 2}),
        "dozing": ("asleep", False, 0, 0, {}),
        "old": ("awake", False, 1, 10, {"H100": 1}),
        "pods": ("starting", False, 2, 20, {"L4": 2}),
        "queued": ("starting", True, 0, 0, {}),
    }
    assert [[user["submission_id"] for user in engines[name]["users"]] for name in ("left", "old")] == [
        ["a", "b"],
        ["old"],
    ]
    assert (engines["left"]["last_use"], engines["old"]["last_use"]) == ("1970-01-01T00:02:00Z", None)
    assert [name for name, one in engines.items() if one["dedicated"]] == ["pods"]

    async with signed_in(api) as browser:
        assert await browser.call("GET", "/ui/system") == 200
    assert "left owner/model 1,088 tokens, fp8 awake 30.0 GiB, 3 replicas 2 \u00d7 H100 a , b" in words(browser.text)
    assert "Waiting for room: engine queued" in words(browser.text)
    assert ('href="#engine-left"' in browser.text, "/ui/models/left" in browser.text) == (True, False)

    def gauges(name):
        return [REGISTRY.get_sample_value(name, {"state": state}) for state in ("starting", "awake", "asleep")]

    async with installation.services("gateway", port=held_port(), health_port=held_port()):
        await eventually(
            lambda: (gauges("modelyard_engines"), gauges("modelyard_engine_users")) == ([2, 2, 1], [2, 3, 1])
        )


async def test_a_developer_sees_no_id_or_repo_of_anothers_private_submission(api, installation, key_for):
    private = {"developer_uid": "ann", "private": True, "model_repo": "ann/secret"}
    await add_submissions(installation, secret1=private, secret2=private, open={"developer_uid": "ann"})
    await add_engine(installation, "secret1", {"secret1": "ann", "open": "ann"})
    await add_engine(installation, "secret2", {"secret2": "ann"})
    [seen] = await api.ok("GET", "/engines", **await key_for("bob"))
    assert (seen["engine_id"], seen["model"], len(seen["users"]), seen["hidden_users"]) == (None, "owner/model", 1, 1)
    assert "secret" not in str(seen)
    own = await api.ok("GET", "/engines", **await key_for("ann"))
    assert own == await api.ok("GET", "/engines")
    assert [(one["engine_id"], one["model"]) for one in own] == [("secret1", "ann/secret"), ("secret2", "ann/secret")]


async def test_cost_is_summed_within_the_period_and_a_developer_gets_their_own(api, installation, key_for):
    now, whole, free = int(time.time()), Amount(1, 0.5, 0.01), Amount(1, 0.25)
    await add_submissions(
        installation,
        a={"developer_uid": "ann"},
        b={"developer_uid": "bob", "model_repo": "Owner/Model"},
        c={"developer_uid": "ann", "model_repo": "ann/other"},
        ancient={"developer_uid": "ann"},
    )
    alone, together = Span(now - 400, now - 300, whole), Span(now - 300, now - 100, whole.times(0.5))
    unpriced, ancient = Span(now - 1000, now, free), Span(0, 100, whole)
    for name, spans in {"a": [alone, together], "b": [together], "c": [unpriced], "ancient": [ancient]}.items():
        await installation.buckets.costs.put(name, Cost(spans=spans))
    for name, span in {"a": Span(now - 400, now - 100, whole), "c": unpriced, "ancient": ancient}.items():
        await installation.buckets.engine_costs.put(name, Cost(spans=[span]))

    async def report(options=None, **query):
        found = await api.ok("GET", "/cost", params=query, **options or {})
        figures = ("name", "submissions", "engine_seconds", "gpu_seconds", "money", "unpriced_seconds")
        return found | {"rows": [tuple(row[name] for name in figures) for row in found["rows"]]}

    def ago(seconds):
        return datetime.fromtimestamp(now - seconds, UTC).replace(tzinfo=None).isoformat()

    day = await report()
    assert day["rows"] == [("a", 1, 200, 100, 2, 0), ("b", 1, 100, 50, 1, 0), ("c", 1, 1000, 250, None, 1000)]
    total = {"engine_seconds": 1300, "gpu_seconds": 400, "money": 3, "unpriced_seconds": 1000}
    assert day["total"] == day["engines_total"] == pytest.approx(total)
    assert (await report(by="owner"))["rows"] == [("ann", 2, 1200, 350, 2, 1000), ("bob", 1, 100, 50, 1, 0)]
    assert [row[:3] for row in (await report(by="repo"))["rows"]] == [("owner/model", 2, 300), ("ann/other", 1, 1000)]
    assert (await report(since=ago(350), until=ago(300)))["rows"] == [
        ("a", 1, 50, 25, 0.5, 0),
        ("c", 1, 50, 12.5, None, 50),
    ]
    assert (await report(since="0001-01-01T00:00:00"))["total"]["engine_seconds"] == 1400
    bob = await key_for("bob")
    own = await report(bob)
    assert (own["rows"], own["total"]["money"], own["engines_total"]) == ([day["rows"][1]], 1, None)
    for query in ({"since": ago(-3600)}, {"since": "lately"}, {"by": "colour"}):
        assert await api.refused("GET", "/cost", params=query) == (422, "invalid_request")

    async with signed_in(api) as admin, signed_in(api, bob["headers"]["Authorization"].split()[1]) as developer:
        assert [await browser.call("GET", "/ui/cost?by=owner") for browser in (admin, developer)] == [200, 200]
    assert "Total 1,300 400 3.0000 partly priced ann 2 submissions" in words(admin.text)
    assert "Total 100 50 1.0000 bob 1 submission 100 50 1.0000 These are your own" in words(developer.text)


async def test_only_recent_rows_are_read_and_none_that_is_rewritten_meanwhile_is_missed(installation, monkeypatch):
    bucket, js = installation.buckets.costs, installation.broker.js
    assert await bucket.written_since(0) == {}
    for number in range(500):
        await bucket.put(f"old{number}", Cost())
    moment, changed = time.time(), Cost(spans=[Span(0, 1, Amount(1))])
    for name in ("old7", "a.b", "deleted", *["busy"] * 50, "moved"):
        await bucket.put(name, Cost())
    await bucket.delete("deleted")
    get_msg, calls = js.get_msg, []

    async def get_during_a_write(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 1:
            await bucket.put("moved", changed)
        return await get_msg(*arguments, **options)

    monkeypatch.setattr(js, "get_msg", get_during_a_write)
    assert await bucket.written_since(moment) == {"old7": Cost(), "a.b": Cost(), "busy": Cost(), "moved": changed}
    assert len(calls) < 100
