import shutil

import pytest

from tests.formats.record import HI, populate, seen_through
from tests.support.stack import Shell
from tests.support.waiting import wait_for


@pytest.mark.slow
def test_a_restored_installation_has_the_same_records_and_does_no_work_again(scripted, hub, orders, tmp_path):
    file = tmp_path / "backup.zip"
    with Shell(tmp_path / "old", **scripted) as old:
        old.up()
        populate(old, hub, tmp_path)
        wait_for(lambda: all(one["ready_replicas"] for one in old.client.records(status="deployed")))
        asking = {"models": ["prod", "sample-lora_v1"], "dataset": "counting", "judge": "sample-judge_v1"}
        evaluated = old.client.wait_for_evaluation(old.client.evaluate(**asking)["evaluation_id"])
        assert evaluated["status"] == "done"
        before = seen_through(old.client)
        assert "31 battles" in old("backup", file).stdout
        assert "Services are running" in old("restore", file, status=1).stderr
        old("down")
        assert "would be lost" in old("restore", file, status=1).stderr
        assert "31 battles" in old("backup", tmp_path / "while-stopped.zip").stdout
    assert file.stat().st_mode & 0o777 == 0o600

    asked = len(hub.requests), len(orders.starts("sample-two_v2"))
    with Shell(tmp_path / "new", **scripted) as new:
        new("restore", file)
        shutil.copytree(tmp_path / "old" / "minio", tmp_path / "new" / "minio")
        new.up()
        for name in (name for name, record in before["records"].items() if record["status"] == "deployed"):
            wait_for(lambda name=name: new.client.record(name)["ready_replicas"] == 1)
        requests = len(orders.requests("sample-judge_v1"))
        again = new.client.wait_for_evaluation(new.client.evaluate(**asking)["evaluation_id"])
        assert (again["result"], len(orders.requests("sample-judge_v1"))) == (evaluated["result"], requests)
        new.client.delete_evaluation(again["evaluation_id"])
        assert new.client.chat("prod", HI)["reward_model"] == "sample-judge_v1"
        after = seen_through(new.client)
        for name, record in after["records"].items():
            # Starting their engines again has added lines.
            del record["logs"][len(before["records"][name]["logs"]) :]
            # And engines cost for as long as they run.
            assert (record.pop("engine_seconds") or 0) >= (before["records"][name].pop("engine_seconds") or 0)
            assert bool(record.pop("cold_start")) == bool(before["records"][name].pop("cold_start"))
            assert record == before["records"][name]
        assert after == before
        assert (len(hub.requests), len(orders.starts("sample-two_v2"))) == asked
        assert new.json("sweep") == {"chores": [], "unknown": [], "problems": []}
