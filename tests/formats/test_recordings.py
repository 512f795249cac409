import asyncio
import base64
import json
import zipfile
from pathlib import Path

import pytest
from pydantic import SecretStr

from modelyard import Client, ModelyardError
from modelyard.artifacts.evaluation_store import logprobs
from modelyard.broker import backups
from modelyard.broker.buckets.hub_tokens import TokenCipher
from modelyard.broker.connection import connect
from modelyard.broker.streams import topology
from modelyard.domain.submissions import events as ev
from tests.formats.record import seen_through
from tests.support import samples
from tests.support.buckets import Buckets
from tests.support.installation import KEY
from tests.support.waiting import eventually

RECORDINGS = sorted(Path(__file__).parent.glob("*.zip"))
# They tell of engines, which no backup holds, and of logs, which expire.
OF_THE_MOMENT = ("stage", "progress", "ready_replicas", "engine_state", "logs")


def within(old, new):
    """A later version may add fields."""
    if isinstance(old, dict):
        return {key: within(old[key], new.get(key, "missing")) for key in old} if isinstance(new, dict) else new
    return list(map(within, old, new)) if isinstance(old, list) and len(old) == len(new or ()) else new


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: path.stem)
async def test_a_recorded_installation_opens_whole(installation, store, recording):
    expected = json.loads(recording.with_suffix(".json").read_text())
    secrets = expected.pop("secrets")
    for key, body in expected.pop("objects", {}).items():
        store.client.put_object(Bucket=store.access.bucket, Key=key, Body=base64.b64decode(body))
    for record in expected["records"].values():
        for field in OF_THE_MOMENT:
            record.pop(field, None)
        if record["status"] == "deployed":
            # Its cost went on growing after the backup.
            record.pop("engine_seconds", None)
            # It described the engine's latest start. The events have the start that it was deployed on.
            record.pop("cold_start", None)
    await backups.restore(installation.settings, recording)
    # Ratings have to come from the battles too.
    await installation.broker.js.purge_stream("KV_modelyard_ratings")
    url = f"http://127.0.0.1:{installation.settings.port}"
    token_key = SecretStr(secrets.get("token key", "k" * 32))
    async with installation.services("gateway", "arena", token_key=token_key):

        async def encrypted_token():
            row = await installation.buckets.credentials.get("ours")
            return row.is_encrypted and TokenCipher(token_key).token_of(row)

        assert await eventually(encrypted_token) == "hf_not_a_real_token"
        await eventually(Buckets(installation.broker).ratings.standings)
        assert within(expected, await asyncio.to_thread(seen_through, Client(url, KEY))) == expected
        assert (await asyncio.to_thread(Client(url, secrets["in force"]).own_key))["name"] == "team"
        with pytest.raises(ModelyardError, match="revoked"):
            await asyncio.to_thread(Client(url, secrets["revoked"]).own_key)


def test_the_first_recording_has_every_event():
    events = json.loads(RECORDINGS[0].with_suffix(".json").read_text())["events"]
    assert len({one["event"] for log in events.values() for one in log}) == 10


def test_the_second_recording_has_both_prompt_formats_a_templates_variables_and_a_preset():
    records = json.loads(RECORDINGS[1].with_suffix(".json").read_text())["records"].values()
    kinds = {(one["prompt_format"], bool(one["chat_template_kwargs"]), one["preset"]) for one in records}
    assert kinds >= {("formatter", False, None), ("chat_template", True, None), ("chat_template", False, "api")}


def test_the_second_recording_has_each_series_of_an_evaluation_and_a_vote():
    recorded = json.loads(RECORDINGS[1].with_suffix(".json").read_text())
    series = {key.split("/")[4] for key in recorded["objects"]}
    assert series >= {"examples", "replies", "likelihoods", "scores", "verdicts", "leads"}
    assert any(agreement["votes"] for agreement in recorded["agreement"].values())


def test_the_second_recording_has_measurements_of_fidelity_a_twin_and_a_calibrated_model():
    recorded = json.loads(RECORDINGS[1].with_suffix(".json").read_text())
    assert {one["status"] for one in recorded["measurements"].values()} == {"done", "failed"}
    for field in ("twin_of", "calibrated_on"):
        assert any(record[field] for record in recorded["records"].values())
    block = next(body for key, body in recorded["objects"].items() if "/logprobs/" in key)
    assert logprobs("source", "text").block.validate_json(base64.b64decode(block))[0].top_tokens


@pytest.mark.parametrize("field", ["tags", "cold_start", "deactivated_by", "teardown_reason"])
def test_the_second_recording_has_tags_cold_starts_and_who_ended_a_model(field):
    assert any(
        record[field] for record in json.loads(RECORDINGS[1].with_suffix(".json").read_text())["records"].values()
    )


async def test_a_restore_touches_nothing_unless_the_file_is_whole_and_nats_is_empty(installation, tmp_path):
    settings, whole = installation.settings, RECORDINGS[0].read_bytes()
    middle = len(whole) // 4
    damaged = {"cut": whole[:middle], "flipped": whole[:middle] + b"????" + whole[middle + 4 :], "empty": b""}
    for name, data in damaged.items():
        (tmp_path / name).write_bytes(data)
    with zipfile.ZipFile(RECORDINGS[0]) as archive, zipfile.ZipFile(tmp_path / "newer", "w") as newer:
        manifest = json.loads(archive.read("backup.json")) | {"format": 99, "streams": {}}
        newer.writestr("backup.json", json.dumps(manifest))
    for name in (*damaged, "newer", "absent"):
        with pytest.raises(ModelyardError) as refusal:
            await backups.restore(settings, tmp_path / name)
        assert refusal.value.code == "backup_unreadable"

    async with installation.services("reaper"):
        await eventually(Buckets(installation.broker).workers.items)
        with pytest.raises(ModelyardError, match="running on this NATS: reaper"):
            await backups.restore(settings, RECORDINGS[0])
    await installation.broker.events.append("a", samples.submitted())
    with pytest.raises(ModelyardError, match="would be lost"):
        await backups.restore(settings, RECORDINGS[0])
    assert (await installation.broker.events.state("a")).get(ev.Submitted)


async def test_a_restore_that_was_cut_off_can_be_run_again(settings):
    manifest = await backups.restore(settings, RECORDINGS[0])
    async with connect(settings) as broker:
        await broker.js.delete_stream(topology.EVENTS)
    await backups.restore(settings, RECORDINGS[0])
    async with connect(settings) as broker:
        assert broker.installation == manifest.installation
        assert (await broker.js.stream_info(topology.EVENTS)).state.messages == manifest.messages(topology.EVENTS)
