"""The old system's records as history."""

from modelyard.domain.submissions import events as ev
from modelyard.parsing.submissions import read_document
from tests.support.buckets import Buckets

RECORD = b"""team-model

submission_id: team-model_v41
developer_uid: dev
status: deployed
model_repo: team/model
model_name: team-model_v41
timestamp: 2024-09-20T00:35:40+00:00
num_battles: 7635
celo_rating: 9999.0
family_friendly_score: 0.0
model_num_parameters: 12772070400.0
gpu_counts: {'NVIDIA RTX A5000': 1}
propriety_score: 0.7
generation_params: {'temperature': 0.9, 'stopping_words': ['\\n']}
"""


async def test_a_record_becomes_history_that_versions_follow_and_its_owner_can_resubmit(api, installation, key_for):
    report = {"submission_id": "team-model_v41", "imported": True, "ignored": ["propriety_score"]}
    assert await api.ok("POST", "/models/import", data=RECORD) == report
    assert await api.ok("POST", "/models/import", data=RECORD) == report | {"imported": False}
    record = await api.ok("GET", "/models/team-model_v41")
    assert [record[field] for field in ("status", "stage", "imported")] == ["torndown", "stopped", True]
    assert (record["timestamp"], record["us_pacific_date"]) == ("2024-09-20T00:35:40Z", "2024-09-19")
    assert (record["num_battles"], record["model_size"], record["gpu_counts"]) == (7635, "13B", {"NVIDIA RTX A5000": 1})
    assert (record["celo_rating"], record["family_friendly_score"]) == (None, None)
    assert list(await api.ok("GET", "/models/?until=2025-01-01")) == list(await api.ok("GET", "/leaderboard"))

    again = await api.ok("POST", "/models/team-model_v41/resubmit", **await key_for("dev"))
    state = await installation.broker.events.state(again["submission_id"])
    assert (state.submission_id, state.due) == ("team-model_v42", "upload")
    assert state.require(ev.Submitted).as_given() == {
        "model_repo": "team/model",
        "generation_params": {"temperature": 0.9, "stopping_words": ["\n"]},
    }
    assert await api.refused("POST", "/models/import", data=RECORD.replace(b"v41", b"v42")) == (409, "id_taken")
    for old, new in ((b"submission_id", b"id"), (b"7635", b"many"), (b"2024-09-20", b"0001-01-01")):
        assert await api.refused("POST", "/models/import", data=RECORD.replace(old, new)) == (422, "invalid_submission")


async def test_a_record_spoils_no_id_and_hides_no_alias(api, installation):
    level = dict.fromkeys(("batch_size", "latency_mean", "latency_p50", "latency_p90"), 1) | {"throughput": "NaN"}
    record = {"submission_id": "old_v1", "model_repo": "old"}
    assert await api.refused("POST", "/models/import", record | {"latencies": [level]}) == (422, "invalid_submission")
    assert (await api.ok("POST", "/models/import", record))["imported"]
    await installation.upload("a")
    await Buckets(installation.broker).aliases.move("prod", await installation.broker.events.state("a"))
    assert await api.refused("POST", "/models/import", record | {"submission_id": "prod"}) == (409, "id_taken")


async def test_the_old_systems_own_records(api, outside_data):
    files = sorted((outside_data / "records").glob("*.txt"))
    assert len(files) == 5
    for file in files:
        old = read_document(file.read_bytes())
        assert (await api.ok("POST", "/models/import", data=file.read_bytes()))["ignored"] == []
        record = await api.ok("GET", f"/models/{old['submission_id']}")
        for field in (
            "developer_uid",
            "model_repo",
            "model_name",
            "formatter",
            "latencies",
            "model_size",
            "gpu_counts",
        ):
            assert record[field] == old.get(field), field
        assert record["celo_rating"] == (1249.44 if file.stem == "profiled" else None)
        version = int(old["submission_id"].rpartition("_v")[2])
        again = await api.ok("POST", f"/models/{old['submission_id']}/resubmit")
        assert again["submission_id"].endswith(f"_v{version + 1}")
