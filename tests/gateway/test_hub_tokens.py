import pytest
from pydantic import SecretStr

from modelyard.broker import backups
from modelyard.broker.buckets.hub_tokens import TokenCipher
from modelyard.broker.buckets.rows import Credential, Presence
from modelyard.domain.submissions import events as ev
from modelyard.errors import OutageError
from tests.support.waiting import eventually

OLD, NEW = "o" * 32, "n" * 32


@pytest.fixture
def gateway_settings(monkeypatch):
    monkeypatch.setattr("modelyard_gateway.service._ENCRYPTION_INTERVAL", 0.1)
    return {"token_key": SecretStr(f"{NEW},{OLD}")}


def cipher(key):
    return TokenCipher(key and SecretStr(key))


def credential(token):
    return Credential(token=token, organizations=["acme"], developers=["admin"])


async def test_tokens_are_encrypted_and_a_resubmit_still_takes_one_over(api, installation):
    await api.ok("PUT", "/credentials/ours", {"token": "hf_stored", "organizations": ["acme"]})
    again = (await api.ok("POST", f"/models/{await api.submit(hf_auth_token='hf_sent')}/resubmit"))["submission_id"]
    request_id = (await installation.broker.events.state(again)).require(ev.Submitted).request_id
    rows = [await installation.buckets.credentials.get("ours"), await installation.buckets.tokens.get(request_id)]
    assert not any("hf_" in row.token[:3] for row in rows)
    assert [cipher(NEW).token_of(row) for row in rows] == ["hf_stored", "hf_sent"]
    for key in (OLD, None):
        with pytest.raises(OutageError, match="cannot be decrypted"):
            cipher(key).token_of(rows[0])
    counts = [await backups.count_unreadable_tokens(installation.settings, SecretStr(key)) for key in (NEW, OLD)]
    assert counts == [0, 3]


async def test_plain_tokens_and_those_of_an_earlier_key_are_migrated_once_no_older_worker_runs(api, installation):
    credentials, workers = installation.buckets.credentials, installation.buckets.workers
    await workers.put("old", Presence(service="uploader", host="old", pid=1))
    await api.ok("PUT", "/credentials/plain", {"token": "hf_plain", "organizations": ["acme"]})
    assert await credentials.get("plain") == credential("hf_plain")
    lost = cipher("x" * 32).encrypted(credential("hf_lost"))
    await credentials.put("lost", lost)
    await credentials.put("earlier", cipher(OLD).encrypted(credential("hf_earlier")))
    await workers.delete("old")

    async def migrated():
        rows = [await credentials.get(name) for name in ("plain", "earlier")]
        return all(row.is_encrypted and cipher(NEW).opens(row) for row in rows) and rows

    assert list(map(cipher(NEW).token_of, await eventually(migrated))) == ["hf_plain", "hf_earlier"]
    assert await credentials.get("lost") == lost
