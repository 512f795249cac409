"""A grid of recipes from the command line, the engines that it takes, and their cost."""

import pytest


def test_a_grid_shares_one_engine_and_its_cost(shell, new_repo):
    repo = new_repo("test/grid")
    done = shell("submit", repo, "--grid", "temperature=0.7,1.0", "--grid", "formatter=auto,chatml")
    ids = [line.split()[0] for line in done.stdout.splitlines()]
    assert done.stdout.splitlines()[1] == f"{ids[1]}  temperature=0.7 formatter=chatml"
    assert done.stderr.endswith("\n4 recipes, 1 engine\n")
    [engine] = shell.json("engines")
    assert (engine["model"], sorted(user["submission_id"] for user in engine["users"])) == (repo, ids)

    own, too_long = shell.json("resubmit", ids[0], "--dedicated", "--grid", "max_input_tokens=64,999999", status=1)
    assert (own["values"], own["engine_id"], own["error"]) == ({"max_input_tokens": 64}, own["submission_id"], None)
    assert (too_long["engine_id"], too_long["error"]["code"]) == (None, "context_too_short")
    assert f"{repo} (fp8, dedicated)" in shell("engines").stdout

    for name in (*ids, own["submission_id"]):
        shell.until(name, status="deployed")
    shell.tear_everything_down()
    report = shell.client.cost()
    assert report["total"] == pytest.approx(report["engines_total"])
    parts = [row["engine_seconds"] for row in report["rows"] if row["name"].startswith("test-grid_")]
    [row] = [
        line.split() for line in shell("cost", "--since", "1h", "--by", "repo").stdout.splitlines() if repo in line
    ]
    assert (len(parts), float(row[1])) == (5, pytest.approx(sum(parts), abs=0.06))
