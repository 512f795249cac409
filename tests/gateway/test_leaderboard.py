"""The leaderboard's figures and their order, with imported history among them."""

import csv
import io
import itertools
import re

import pytest

from modelyard.domain.arena.battles import Battle
from modelyard.domain.arena.history import history_fields
from modelyard.domain.arena.standings import Standing
from modelyard.domain.submissions import events as ev
from modelyard_gateway.records.build_record import record_of
from modelyard_gateway.web.plot import notes_on_plot, rating_against_throughput
from modelyard_gateway.web.rendering import parameters
from tests.gateway.test_pages import signed_in
from tests.support import samples
from tests.support.waiting import eventually

OLD = {"num_battles": 30_000, "num_wins": 18_000, "win_ratio": 0.6, "celo_rating": 1249.4}


async def add(installation, name, *events):
    for event in events:
        await installation.broker.events.append(name, event)


async def battle(api, left, right, wins, losses=0):
    rows = [
        {"battle_id": f"{left}-{right}-{n}", "left": left, "right": right, "winner": "left" if n < wins else "right"}
        for n in range(wins + losses)
    ]
    return await api.ok("POST", "/arena/battles", rows)


async def counted(api, name, battles):
    async def board():
        found = await api.ok("GET", "/leaderboard")
        return name in found and found[name]["num_battles"] == battles and found

    return await eventually(board)


async def test_history_and_todays_battles_are_in_one_order_on_the_page_and_in_the_export(api, installation):
    pasts = {
        "old": OLD | {"model_num_parameters": 1_543_714_304},
        "small": {"num_battles": 15, "win_ratio": 0.2, "model_num_parameters": 2_500_000_000},
        "endless": {"num_battles": 10**30},
        "blank": {},
    }
    for name, past in pasts.items():
        await add(installation, name, samples.submitted(imported=True, past=past))
    for name in ("a", "b"):
        await add(installation, name, *samples.serving())
    async with installation.services("arena", rating_interval=0.05), signed_in(api) as browser:
        await battle(api, "a", "b", 15, 5)
        await battle(api, "old", "b", 1)
        old = (await counted(api, "b", 21))["old"]
        assert (old["num_battles"], old["num_wins"], old["celo_rating"]) == (30_001, 18_001, 1249.4)

        orders = {
            "sort=battles": ["endless", "old", "b", "a", "small", "blank"],
            "sort=battles&ascending=true": ["small", "a", "b", "old", "endless", "blank"],
            "sort=win_ratio": ["a", "old", "b", "small", "blank", "endless"],
            "sort=win_ratio&ascending=true": ["small", "b", "old", "a", "blank", "endless"],
        }
        for query, order in orders.items():
            await browser.call("GET", f"/ui/leaderboard.csv?{query}")
            assert [row[0] for row in csv.reader(io.StringIO(browser.text))][1:] == order
            await browser.call("GET", f"/ui/leaderboard?{query}")
            assert re.findall(r'class="id" href="/ui/models/(\w+)"', browser.text) == order
    assert re.findall(r'"parameters">([\d.]+B)<', browser.text) == ["2.5B", "1.54B"]
    assert old["model_size"] == "2B"


async def test_a_model_that_never_served_gets_no_battles_and_no_rank(api, installation):
    for name in ("a", "b"):
        await add(installation, name, *samples.serving())
    await add(installation, "broken", samples.submitted(), samples.uploaded(), ev.Failed())
    report = await battle(api, "broken", "a", 12)
    assert (report["imported"], len(report["rejected"])) == (0, 12)
    assert "ended before it served" in report["rejected"][0]["message"]

    # As an earlier release or a bare NATS client has stored them.
    for number in range(12):
        await installation.broker.battles.append(f"stored-{number}", Battle("broken", "a", "left"))
    await battle(api, "a", "b", 8, 4)
    async with installation.services("arena", rating_interval=0.05):
        board = await counted(api, "b", 12)
    assert list(board) == ["a", "b", "broken"]
    assert (board["broken"]["celo_rating"], "before it served" in board["broken"]["celo_reason"]) == (None, True)
    assert board["a"]["celo_rating"] + board["b"]["celo_rating"] == pytest.approx(2000, abs=0.02)


def test_history_that_is_rated_here_keeps_its_battles_and_names_its_old_rating():
    fields = history_fields(ev.Past(**OLD), Standing(10_000, 1000, 2000, rating=900, margin=10))
    assert (fields["num_battles"], fields["num_wins"], fields["win_ratio"]) == (40_000, 19_000, 0.5)
    assert (fields["celo_rating"], fields["celo_interval"]) == (900, [890, 910])
    assert fields["celo_reason"] == "It is rated on its 10,000 battles here. On the other system's scale it had 1249."


def test_a_size_has_three_digits():
    counts = (950, 134_515_008, 999_600_000, 1_543_714_304, 12_772_070_400, 1_026_000_000_000)
    assert list(map(parameters, counts)) == ["950", "135M", "1B", "1.54B", "12.8B", "1.03T"]


@pytest.mark.parametrize("width", [380, 1000])
def test_the_plot_overprints_no_label_and_names_the_models_that_it_lacks(width):
    def rated(name, rating, rate):
        standing = Standing(20, 10, 0, rating, 30)
        return record_of(
            samples.state_of(samples.submitted(), ev.Profiled(throughput_3p7s=rate), submission_id=name), None, standing
        )

    crowd = [rated(f"team-model_v{number}", 1000 - number, 2 + number % 3 / 100) for number in range(20)]
    records = [
        rated("alone", 1400, 1),
        *crowd,
        rated("slow", 900, None),
        record_of(samples.state_of(samples.submitted()), None),
    ]
    records[0] = records[0].model_copy(update={"throughput_3p7s": None, "throughput_at_least": 1})
    places = {record.submission_id: place for place, record in enumerate(records, 1)}
    labels = rating_against_throughput(records, places, width, 300).labels
    assert (labels[0].text, labels[1].text.split()[0]) == ("#1 alone", "#2")
    for one, other in itertools.combinations(sorted(labels), 2):
        assert abs(one.y - other.y) >= 12 or one.x + 7.2 * len(one.text) <= other.x
    assert notes_on_plot(records) == [
        "A hollow point is a lower bound: that model never got as slow as the target latency.",
        "Not plotted, for lack of a throughput: slow.",
        "Not plotted, for lack of a rating here: 1 model.",
    ]
