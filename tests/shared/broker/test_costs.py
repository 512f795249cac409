import asyncio
import random
from types import SimpleNamespace

import pytest

from modelyard.broker.buckets import costs as booking
from modelyard.broker.buckets.engines import EngineRegistry
from modelyard.domain.engines.cost import Amount, Cost, Span, rate_of
from modelyard.domain.engines.engine import User
from modelyard.domain.engines.ledger import Reservation
from modelyard.domain.engines.sizing import GIB, Device, Hardware, Need
from tests.deployer.test_sharing_rules import engine
from tests.support.buckets import Buckets

RATE = Amount(1, 0.5, 0.001)


def test_a_process_costs_its_share_of_each_device_and_a_pod_whole_gpus():
    gpus = [Device(id=name, name="H100", memory=72 * GIB, total_memory=80 * GIB, price_per_hour=3.6) for name in "01"]
    held = Reservation(engine_id="a", need=Need(2, 20 * GIB, 0), replicas=1, since=0, devices=[["0", "1"]])
    assert rate_of(held, Hardware(engine="vllm", devices=gpus), 1) == pytest.approx((1, 0.5, 0.0005))
    cluster = Hardware(engine="vllm", devices=[], nodes=[Hardware(engine="vllm", name="H100", devices=gpus)])
    assert rate_of(held.model_copy(update={"node": "H100"}), cluster, 3) == pytest.approx((3, 6, 0.006))
    cpu = Hardware(engine="builtin", devices=[Device(id="cpu", name="main memory", memory=GIB, total_memory=GIB)])
    assert rate_of(held.model_copy(update={"devices": [["cpu"]]}), cpu, 1) == (1, 0, None)
    assert rate_of(held.model_copy(update={"devices": None}), cpu, 1) == Amount()


def test_a_long_life_keeps_its_total_in_a_bounded_row():
    chance, cost, expected = random.Random(1), Cost(), 0
    for number in range(700):
        span = Span(100 * number, 100 * number + chance.uniform(1, 100), Amount(chance.random(), 1))
        cost, expected = cost.with_(span).with_(span), expected + span.amount.engine_seconds
    assert (len(cost.spans), cost.total().engine_seconds) == (500, pytest.approx(expected))
    assert cost.total(until=1234).plus(cost.total(since=1234)).engine_seconds == pytest.approx(expected)


@pytest.fixture
async def books(broker, monkeypatch):
    buckets, clock = Buckets(broker), SimpleNamespace(now=1000)
    monkeypatch.setattr(booking, "time", SimpleNamespace(time=lambda: clock.now))
    registry = EngineRegistry(buckets.engines)
    costs = booking.Costs(registry, buckets.costs, buckets.engine_costs)
    await registry.create(engine("a"))

    async def book(at, rate=None, users=None, is_running=True):
        """As three processes at once would."""
        clock.now = at
        if users:
            await registry.update("a", lambda old: old.with_(users=[User(submission_id=n, owner="o") for n in users]))
        row = await registry.get("a")
        await asyncio.gather(*(costs.book(row, rate, is_running=is_running) for _ in range(3)))

    async def seconds():
        rows = await buckets.costs.items() | {"engine": await buckets.engine_costs.get("a")}
        return {name: cost.total().engine_seconds for name, cost in rows.items()}

    return SimpleNamespace(book=book, seconds=seconds, buckets=buckets)


async def test_each_second_is_divided_among_the_users_of_that_second_and_booked_once(books):
    await books.book(1000, RATE)
    await books.book(1004, users="ab")
    await books.book(1024)
    await books.book(1026, users="b")
    await books.book(1030, Amount())
    await books.book(5000, RATE)
    assert await books.seconds() == {"a": 15, "b": 15, "engine": 30}
    assert (await books.buckets.costs.get("b")).total() == pytest.approx((15, 7.5, 0.015))


async def test_time_without_a_deployer_is_charged_only_if_the_engine_ran(books):
    await books.book(1000, RATE)
    await books.book(2000)
    await books.book(9000, is_running=False)
    await books.book(9010)
    assert await books.seconds() == {"a": 1010, "engine": 1010}


async def test_a_charge_that_was_half_booked_is_finished_by_the_next(books, monkeypatch):
    await books.book(1000, RATE, users="ab")
    change = books.buckets.costs.change

    async def dying(name, decide):
        if name == "b":
            raise ConnectionError
        return await change(name, decide)

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(books.buckets.costs, "change", dying)
        await books.book(1020)
    await books.book(1022, Amount())
    assert await books.seconds() == {"a": 11, "b": 11, "engine": 22}
