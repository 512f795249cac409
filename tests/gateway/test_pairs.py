"""An evaluation's pairs, their export, and blind votes on them. The tests write the row and the store themselves."""

import asyncio
import csv
import io
import json
import random

import pytest
from typer.testing import CliRunner

from modelyard.domain.evaluations.records import StoredReply
from modelyard_cli.main import app
from modelyard_gateway.evaluations import paging, votes
from modelyard_gateway.evaluations.agreement import StoredVote, agreement_of
from modelyard_gateway.evaluations.pairs import StoredPairs
from tests.support.evaluations import REFERENCE, Evaluating
from tests.support.installation import KEY
from tests.support.judged import BASELINE, judged

# The worst are rows 35 and 3, the best is row 20, and row 2 has no verdict.
LEADS = [{35: -0.5, 3: -0.25, 20: 0.5, 2: None}.get(row, 0.125) for row in range(1, 41)]
ROOT = "/evaluations/done"


@pytest.fixture
def evaluating(broker, store):
    return Evaluating(broker, store)


async def test_the_worst_regressions_come_first_by_every_kind_of_judge(api, evaluating, monkeypatch):
    monkeypatch.setattr(paging, "SUMMARY", 32)
    dataset = await evaluating.dataset(40)
    for kind, field, worst in (
        ("chat", "score", None),
        ("scorer", "score", -0.5),
        ("likelihood", "bits_per_byte", 1.5),
    ):
        await judged(evaluating, dataset, {"new": LEADS, "dropped": LEADS}, kind, name=kind, tried={"dropped": 16})
        path = f"/evaluations/{kind}/pairs"
        first, second = await api.ok("GET", f"{path}?limit=30"), await api.ok("GET", f"{path}?offset=30")
        rows = [pair["row"] for pair in first["pairs"] + second["pairs"]]
        assert (rows[:3], rows[-2:], sorted(rows)) == ([35, 3, 1], [20, 2], list(range(1, 41)))
        assert [first[key] for key in ("model", "total", "worse", "better", "without_verdict")] == ["new", 40, 2, 37, 1]
        pair = first["pairs"][0]
        assert (pair["messages"][0]["content"], pair["reference"]) == ("Private question 34?", REFERENCE)
        assert [pair[side]["reply"]["text"] for side in ("baseline", "candidate")] == [
            "Stale answer 35",
            "Fresh answer 35",
        ]
        assert (pair["share"], pair["candidate"][field], second["pairs"][-1]["share"]) == (0, worst, None)
        assert (await api.ok("GET", f"{path}?order=best&limit=1"))["pairs"][0]["row"] == 20
        # The store has all 40 of its replies, but the evaluation took 16.
        dropped = await api.ok("GET", f"{path}?model=dropped")
        assert (len(dropped["pairs"]), dropped["pairs"][0]["row"]) == (16, 3)
    assert await api.refused("GET", f"{path}?model={BASELINE}") == (404, "not_found")
    await judged(evaluating, dataset, {}, name="alone")
    alone = await api.ok("GET", "/evaluations/alone/pairs?limit=1")
    assert (alone["without_verdict"], alone["pairs"][0]["baseline"]["reply"]["text"]) == (40, "Stale answer 1")


async def test_sorting_goes_on_where_it_stopped_and_then_reads_only_the_pages_blocks(evaluating, monkeypatch):
    monkeypatch.setattr(paging, "SUMMARY", 32)
    stored = StoredPairs(evaluating.store, await judged(evaluating, await evaluating.dataset(40), {"new": LEADS}))
    with pytest.raises(paging.StillSorting):
        await paging.page_of_pairs(stored, None, "worst", 0, 1, patience=0)
    page = await paging.page_of_pairs(stored, None, "worst", 0, 1, patience=0)
    blocks, read = set(), evaluating.store.read

    async def noting(dataset, series, block):
        blocks.update([] if series.path.startswith("leads") else [block])
        return await read(dataset, series, block)

    monkeypatch.setattr(evaluating.store, "read", noting)
    assert (await paging.page_of_pairs(stored, None, "worst", 0, 1), blocks) == (page, {2})


async def test_an_export_keeps_text_as_text_and_gives_the_leaderboard_its_win_rate(api, evaluating, tmp_path):
    formula = '=HYPERLINK("x"),\n@é'

    def reply(model, row):
        return StoredReply(text=formula if row == 1 else model)

    leads = {"new": LEADS, "dropped": LEADS[:16]}
    evaluation = await judged(evaluating, await evaluating.dataset(40), leads, reply=reply)
    environment = {"MODELYARD_URL": f"http://127.0.0.1:{api.settings.port}", "MODELYARD_API_KEY": KEY}

    async def run(*arguments):
        return await asyncio.to_thread(CliRunner().invoke, app, list(map(str, arguments)), env=environment)

    for file in (tmp_path / "pairs.jsonl", tmp_path / "pairs.csv"):
        assert (await run("evaluations", "export", "done", file)).exit_code == 0
        rated = await run("leaderboard", "--from", file, "--json")
        assert rated.exit_code == 0, rated.output
        for model in leads:
            figures = json.loads(rated.stdout)[model]
            assert figures["win_ratio"] == pytest.approx(evaluation.result.models[model].win_rate)
    assert (await run("evaluations", "export", "typo", file)).exit_code != 0
    rows = list(csv.DictReader(io.StringIO(file.read_text("utf-8-sig"))))
    assert (len(rows), rows[0]["left_reply"]) == (39 + 15, "'=HYPERLINK(\"x\"),'\n'@é")
    assert [rows[1][key] for key in ("group", "winner", "left_length", "right_length")] == ["3", "0.25", "3", "9"]
    printed = await run("evaluations", "export", "done", "--all", "--model", "dropped")
    lines = list(map(json.loads, printed.stdout.splitlines()))
    assert (len(lines), lines[0]["left_reply"], lines[1]["winner"], lines[1]["as_second"]) == (16, formula, None, 0.5)


async def test_votes_are_blind_count_once_and_go_with_their_dataset(api, evaluating, key_for, monkeypatch):
    monkeypatch.setattr(votes, "_RANDOM", random.Random(1))

    def reply(model, row):
        is_refused = row == 4 and model == "new"
        return StoredReply(
            text=f"Same {row}" if 5 <= row <= 15 else f"{len(model)} {row}", error="No." if is_refused else None
        )

    dataset = await evaluating.dataset(18)
    await judged(evaluating, dataset, {"new": LEADS[:18]}, reply=reply)
    colleague, stranger = await key_for("colleague", "admin"), await key_for("stranger")
    for route in ("pairs", "export", "ballot", "agreement"):
        assert await api.refused("GET", f"{ROOT}/{route}", **stranger) == (404, "not_found")
    sides, id_lengths = [], set()
    while ballot := (await api.ok("GET", f"{ROOT}/ballot"))["ballot"]:
        assert set(ballot) == {"ballot_id", "messages", "left", "right"}
        # This voter always prefers the candidate, whose replies start with 3.
        cast = {"ballot_id": ballot["ballot_id"], "winner": "left" if ballot["left"].startswith("3") else "right"}
        counted = await api.ok("POST", f"{ROOT}/votes", cast)
        share = 0.5 + lead if (lead := LEADS[counted["pair"]["row"] - 1]) else None
        assert counted[cast["winner"]] == "new"
        assert counted["judges_share"] == (share if cast["winner"] == "left" or share is None else 1 - share)
        sides.append(cast["winner"])
        id_lengths.add(len(ballot["ballot_id"]))
    assert (len(sides), set(sides), len(id_lengths)) == (6, {"left", "right"}, 1)
    assert await api.ok("POST", f"{ROOT}/votes", cast) == counted
    assert await api.refused("POST", f"{ROOT}/votes", cast | {"winner": "tie"}) == (409, "already_voted")
    assert await api.refused("POST", f"{ROOT}/votes", cast, **colleague) == (404, "not_found")
    assert await api.refused("POST", f"{ROOT}/votes", cast | {"ballot_id": "é"}) == (404, "not_found")
    other = (await api.ok("GET", f"{ROOT}/ballot", **colleague))["ballot"]
    tie = {"ballot_id": other["ballot_id"], "winner": "tie"}
    await asyncio.gather(*(api.ok("POST", f"{ROOT}/votes", tie, **colleague) for _ in range(3)))
    agreement = await api.ok("GET", f"{ROOT}/agreement")
    assert [agreement[key] for key in ("votes", "voters", "compared", "agreed")] == [7, 2, 5, 4]

    await api.ok("DELETE", "/datasets/chats")
    assert evaluating.stored(dataset) == []
    for route in ("pairs", "export", "ballot", "agreement"):
        assert await api.refused("GET", f"{ROOT}/{route}") == (409, "dataset_missing")
    await evaluating.dataset(18)
    assert await api.refused("GET", f"{ROOT}/export") == (409, "dataset_missing")


def test_more_voters_on_the_same_conversations_do_not_narrow_the_interval():
    def cast_by(voter):
        return [StoredVote(voter=voter, model="a", place=n, share=float(n < 8), judges_share=0.9) for n in range(10)]

    alone, together = agreement_of(cast_by("one")), agreement_of(cast_by("one") + cast_by("two"))
    assert (alone.rate, together.compared) == (0.8, 20)
    assert together.interval == alone.interval == pytest.approx((0.490, 0.943), abs=0.001)
