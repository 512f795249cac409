import asyncio
import json

from modelyard.broker.streams import topology
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams
from tests.support import samples
from tests.support.buckets import Buckets
from tests.support.waiting import eventually

HI = {"chat_history": [{"sender": "user", "message": "hi"}]}


async def stored(installation):
    return (await installation.broker.js.stream_info(topology.BATTLES)).state.messages


async def test_a_battle_is_blind_until_its_one_vote(api, installation):
    async with installation.services("deployer", "arena", rating_interval=0.05):
        await installation.serve("a")
        await installation.serve("scorer", kind="scorer")
        await installation.upload("unmeasured")
        await installation.event("unmeasured", ev.Deployed)
        await installation.broker.events.append("unmeasured", samples.checked())
        assert await api.refused("POST", "/arena/chat", HI) == (409, "too_few_models")
        await installation.serve("b")
        for name, text in (("a", "good"), ("b", "bad")):
            installation.orders.give(name, "say", text)

        sides = set()
        for _ in range(24):
            battle = await api.ok("POST", "/arena/chat", HI)
            assert (set(battle), {battle["left"], battle["right"]}) == ({"battle_id", "left", "right"}, {"good", "bad"})
            path, winner = f"/arena/battles/{battle['battle_id']}/vote", "left" if battle["left"] == "good" else "right"
            votes = await asyncio.gather(*(api.ok("POST", path, {"winner": winner}) for _ in range(3)))
            assert ([one[winner] for one in votes], sum(one["counted"] for one in votes)) == (["a"] * 3, 1)
            sides.add(winner)
        assert sides == {"left", "right"}
        assert await api.refused("POST", path, {"winner": "tie"}) == (409, "already_voted")
        assert await api.refused("POST", path, {"winner": "a"}) == (422, "invalid_request")
        assert await api.refused("POST", "/arena/battles/%3E/vote", {"winner": "tie"}) == (404, "not_found")

        async def rated():
            record = await api.ok("GET", "/models/a")
            return record["num_battles"] == 24 and record

        record = await eventually(rated)
        low, high = record["celo_interval"]
        assert (record["num_wins"], record["win_ratio"], 1000 < low < record["celo_rating"] < high) == (24, 1, True)
        assert list(await api.ok("GET", "/leaderboard")) == ["a", "b", "unmeasured"]

        await api.ok("POST", "/models/b/deactivate")
        assert await api.refused("POST", "/arena/chat", HI) == (409, "too_few_models")
        assert list(await api.ok("GET", "/leaderboard?live=true")) == ["a", "unmeasured"]
        assert list(await api.ok("GET", "/leaderboard?limit=1&offset=1")) == ["b"]
        assert "offset=2" in api.headers["Link"]


async def test_a_chat_that_is_too_long_for_a_battle_is_the_voters_to_shorten(api, installation):
    async with installation.services("deployer"):
        await installation.serve("cuts")
        await installation.serve("refuses", generation_params=GenerationParams(max_input_tokens=60, overflow="refuse"))
        status, answer = await api.call("POST", "/arena/chat", {"memory": "long " * 100})
    assert (status, answer["error"]["code"], "refuses" in str(answer)) == (400, "context_length_exceeded", False)
    assert not [line for line in await installation.broker.journal.lines("refuses") if "battle" in line.entry]


async def test_a_battle_with_a_failed_side_counts_for_nobody_and_that_model_sits_out(api, installation):
    async with installation.services("deployer"):
        for name in ("one", "other", "faulty"):
            await installation.serve(name)
        installation.orders.give("faulty", "broken")

        async def failure():
            status, answer = await api.call("POST", "/arena/chat", HI)
            return status == 502 and answer["error"]

        error = await eventually(failure)
        opened = len(await Buckets(installation.broker).open_battles.items())
        assert (error["code"], "faulty" in json.dumps(error)) == ("battle_failed", False)
        for _ in range(15):
            await api.ok("POST", "/arena/chat", HI)
    battles = list((await Buckets(installation.broker).open_battles.items()).values())
    assert (len(battles), {name for one in battles for name in (one.left, one.right)}) == (
        opened + 15,
        {"one", "other"},
    )
    assert any("scripted failure" in line.entry for line in await installation.broker.journal.lines("faulty"))


async def test_results_are_imported_once_and_each_bad_row_is_named(api, installation):
    broker = installation.broker
    for name, kind in (("a", "chat"), ("b", "chat"), ("scorer", "scorer")):
        for event in (samples.submitted(), samples.uploaded(kind=kind)):
            await broker.events.append(name, event)
    await Buckets(broker).aliases.move("prod", await broker.events.state("a"))
    odd_ids = ["x.y", "x=2ey", "*", "> z", "ü" * 128]
    rows = [{"battle_id": one, "left": "prod", "right": "b", "winner": "left"} for one in odd_ids]
    assert await api.ok("POST", "/arena/battles", rows) == {"imported": 5, "repeated": 0, "rejected": []}
    assert await broker.battles.get("*") == ("a", "b", "left")

    lines = ["battle_id;left;right;winner", "x.y;a;b;left", "*;a;b;tie", "1;a;c;tie", "2;a;scorer;tie", ";a;b;tie"]
    report = await api.ok("POST", "/arena/battles", data="\r\n".join([*lines, "3;a;prod;tie", "4;b;a;tie"]).encode())
    assert (report["imported"], report["repeated"]) == (1, 1)
    causes = {3: "is taken", 4: "'c' is no submission", 5: "scorer", 6: "battle_id is missing", 7: "both 'a'"}
    assert {bad["row"]: causes[bad["row"]] in bad["message"] for bad in report["rejected"]} == dict.fromkeys(
        causes, True
    )
    assert await api.refused("POST", "/arena/battles", data=b"a,b") == (422, "unreadable_battles")
    assert await api.refused("POST", "/arena/battles", rows[:1] * 10_001) == (413, "too_large")
    assert await stored(installation) == 6


async def test_a_competition_can_keep_developers_from_voting(api, key_for):
    developer, app = await key_for("dev"), await key_for("site", "app")
    assert await api.refused("POST", "/arena/chat", HI, **developer) == (409, "too_few_models")
    api.settings.developers_vote = False
    assert await api.refused("POST", "/arena/chat", HI, **developer) == (403, "forbidden")
    assert await api.refused("POST", "/arena/battles/1/vote", {"winner": "tie"}, **developer) == (403, "forbidden")
    assert await api.refused("POST", "/arena/chat", HI, **app) == (409, "too_few_models")
