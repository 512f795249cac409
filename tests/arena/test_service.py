import asyncio
import json

from pydantic import TypeAdapter

from modelyard.broker.buckets.rows import Endpoints
from modelyard.broker.rpc.retire import RETIRE_SUBJECT, Retirement
from modelyard.broker.streams import topology
from modelyard.broker.streams.battle_log import BattleLog
from modelyard.domain.submissions import events as ev
from modelyard_arena import battle_counter
from tests.arena.simulation import results
from tests.support import samples
from tests.support.buckets import Buckets
from tests.support.waiting import eventually

QUICK = {"rating_interval": 0.05}


async def publish(broker, name, battles):
    await asyncio.gather(*(broker.battles.append(f"{name}-{n}", battle) for n, battle in enumerate(battles)))


async def battles_of(broker, name, count):
    async def counted():
        standing = (await Buckets(broker).ratings.standings()).get(name)
        return standing if standing and standing.battles == count else None

    return await eventually(counted, what=f"{count} battles of {name}")


async def serving(broker, name, asked=None, **found):
    for event in (samples.submitted(**asked or {}), samples.uploaded(**found), *samples.serving()[2:]):
        await broker.events.append(name, event)
    await Buckets(broker).endpoints.put(name, Endpoints(urls=["http://127.0.0.1:1"]))


async def retire(broker, dry_run):
    answer = await broker.client.request(RETIRE_SUBJECT, json.dumps({"dry_run": dry_run}).encode(), 30)
    return {one.submission_id: one.spared_as for one in TypeAdapter(list[Retirement]).validate_json(answer.data)}


async def test_a_bare_client_publishes_battles_and_a_malformed_one_stops_nothing(installation, broker):
    async with installation.services("arena", "arena", **QUICK):
        for number, body in enumerate((b"{", b"[]", b'{"left": "a", "right": "a", "winner": "tie"}', b"\xff", b"")):
            await broker.js.publish(f"modelyard_battles.bad-{number}", body)
        for number in range(12):
            body = {"left": "a", "right": "b", "winner": "left" if number < 9 else "right", "voter": 7}
            await broker.js.publish(f"modelyard_battles.{number}", json.dumps(body).encode())
        assert (await battles_of(broker, "a", 12)).rating == 1095.42

        await broker.js.delete_msg(topology.BATTLES, 6)
        assert (await battles_of(broker, "a", 11)).wins == 8


async def test_a_restart_reads_only_the_battles_since_the_checkpoint(installation, broker, monkeypatch):
    monkeypatch.setattr(battle_counter, "CHECKPOINT_EVERY", 100)
    await publish(broker, "early", results("a", "b", 80, 40))
    async with installation.services("arena", **QUICK):
        await battles_of(broker, "a", 120)
    await publish(broker, "late", results("c", "b", 10, 10))
    read, asked = BattleLog.read, set()
    monkeypatch.setattr(BattleLog, "read", lambda log, positions: asked.update(positions) or read(log, positions))
    async with installation.services("arena", **QUICK):
        assert (await battles_of(broker, "b", 140)).wins == 50
    assert asked == set(range(120, 141))

    # The checkpoint is of a log that is gone.
    await broker.js.delete_stream(topology.BATTLES)
    await broker.declare()
    await publish(broker, "other", results("a", "z", 65, 65))
    async with installation.services("arena", **QUICK):
        await battles_of(broker, "z", 130)
    assert list(await Buckets(broker).ratings.standings()) == ["a", "z"]


async def test_losers_are_retired_but_for_the_spared_and_stay_in_the_fit(installation, broker):
    losers = ("loser", "anchor", "pinned", "aliased")
    for name in ("first", "second", *losers):
        await serving(broker, name)
    await installation.override("pinned", pinned=True)
    await Buckets(broker).aliases.move("prod", await broker.events.state("aliased"))
    await publish(broker, "top", results("first", "second", 60, 60))
    for name in losers:
        await publish(broker, name, results(name, "second", 5, 95))
    rules = QUICK | {"keep_top": 2, "anchor_model": "anchor", "anchor_rating": 500}
    expected = {"loser": None, "anchor": "the anchor", "pinned": "pinned", "aliased": "named by the alias prod"}

    async def is_announced():
        return any("A dry run would retire it" in line.entry for line in await broker.journal.lines("loser"))

    async with installation.services("arena", **rules, retirement="dry_run"):
        await eventually(is_announced)
        assert await retire(broker, dry_run=True) == expected
    assert (await broker.events.state("loser")).live

    async with installation.services("arena", "arena", **rules):
        assert (
            "clearly outside the top 2 after 100 battles" in (await installation.event("loser", ev.Deactivated)).reason
        )
        assert await retire(broker, dry_run=False) == {name: expected[name] for name in losers[1:]}
    standings = await Buckets(broker).ratings.standings()
    assert (standings["anchor"].rating, standings["loser"].rating) == (500, 500)
    assert [(await broker.events.state(name)).live for name in ("first", "second", *losers[1:])] == [True] * 5


async def test_the_lifetime_spares_scorers_in_use_and_two_models(installation, broker):
    for name in ("used", "unused", "operators"):
        await serving(broker, name, kind="scorer")
    for name in ("a", "b", "c"):
        await serving(broker, name, asked={"reward_model": "used"})
    async with installation.services("arena", retirement="off", max_lifetime=1e-3, default_reward_model="operators"):
        assert await retire(broker, dry_run=False) == {
            "used": "the scorer of a",
            "unused": None,
            "operators": "the scorer of the operator's settings",
            "a": None,
            "b": "one of the arena's last two",
            "c": "one of the arena's last two",
        }
    assert [(await broker.events.state(name)).status for name in ("a", "unused", "b")] == ["inactive"] * 2 + [
        "deployed"
    ]
