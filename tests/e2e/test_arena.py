"""A competition from the command line: keys, battles, ratings, a retirement, and the way back."""

import json

import pytest

from tests.support.stack import Shell
from tests.support.waiting import wait_for


@pytest.mark.slow
def test_a_loser_is_retired_unwatched_and_comes_back_without_moving_its_weights(scripted, hub, new_repo, tmp_path):
    rules = {"MODELYARD_KEEP_TOP": "2", "MODELYARD_RATING_INTERVAL": "0.2", "MODELYARD_ARTIFACT_RETENTION": "3600"}
    with Shell(tmp_path / "home", **scripted | rules) as admin:
        admin.up()
        key = admin("keys", "create", "dev", "--max-live", "3", "--max-parameters", "0.5B").stdout.strip()
        developer = Shell(admin.files.root, MODELYARD_API_KEY=key)
        best, good, weak = (developer("submit", new_repo(f"test/rival-{n}")).stdout.strip() for n in range(3))
        assert "quota is 3" in developer("submit", "test/rival-0", status=1).stderr
        assert "forbidden" in developer("keys", "list", status=1).stderr
        for name in (best, good, weak):
            admin.until(name, stage="serving")

        results = [(best, good, "left" if n % 5 < 3 else "right") for n in range(100)]
        results += [(weak, good, "right" if n % 10 else "tie") for n in range(100)]
        rows = [f"{number};{';'.join(result)}" for number, result in enumerate(results)]
        file = tmp_path / "votes.csv"
        file.write_text("\r\n".join(["Battle ID;Left;Right;Winner", *rows, "x;nobody;else;tie"]), encoding="utf-8-sig")
        done = admin("battles", file, status=1)
        assert ("200 imported" in done.stdout, "row 202 is left out: 'nobody'" in done.stderr) == (True, True)
        assert admin.json("battles", file, status=1)["repeated"] == 200

        retired = admin.until(weak, status="torndown")
        assert "clearly outside the top 2" in retired["deactivation_reason"]
        assert (retired["deactivated_by"], retired["torn_down_by"]) == ("arena", "reaper")
        wait_for(lambda: admin.client.record(weak)["num_battles"] == 100)
        board = developer.json("leaderboard")
        file.write_text("\n".join(["battle_id;left;right;winner", *rows]))
        alone = Shell(tmp_path / "no-stack").json("leaderboard", "--from", file)
        assert list(board) == list(alone) == [best, good, weak]
        assert all(alone[name].pop("win_ratio_standard_error") > 0 for name in alone)
        assert all(alone[name].pop("length_controlled_win_rate") is None for name in alone)
        assert all(board[name][field] == value for name in alone for field, value in alone[name].items())
        assert admin("retire", "--dry-run").stdout == "Nobody is due.\n"

        downloads = len(hub.downloads)
        assert developer.json("resubmit", weak, "--wait")["artifact"]["reused"]
        assert len(hub.downloads) == downloads

        file.write_text(json.dumps({"old_v7": {"model_repo": "test/rival-0"}, "bad": {}}))
        assert admin("import", file, status=1).stdout == "old_v7 is imported\n"
        file.write_text('[{"model_repo": "test/rival-0"},\n]')
        assert "The list is not JSON" in admin("import", file, status=1).stderr
        file.write_text('```json\n[{"submission_id": "pasted_v1", "model_repo": "test/rival-0"}]\n```\n')
        assert admin("import", file).stdout == "pasted_v1 is imported\n"
        assert admin.json("keys", "quota", "dev", "--max-live", "none")["quota"]["max_parameters"] == 5 * 10**8
        assert developer("submit", "test/rival-0").stdout == "test-rival-0_v8\n"
        admin("keys", "revoke", "dev")
        assert "revoked" in developer("list", status=1).stderr
