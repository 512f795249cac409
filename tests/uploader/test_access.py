"""Whose token is sent where, and which folders may be read."""

import os
import shutil

import pytest
from pydantic import SecretStr

from modelyard.broker.buckets.hub_tokens import TokenCipher
from modelyard.broker.buckets.rows import Credential
from tests.support.buckets import Buckets
from tests.support.models import load_weights, save_weights

SECRET = "hf_ThisIsTheSecret"


def tokens_sent(hub):
    return {request.authorization for request in hub.requests}


async def test_a_submissions_token_opens_its_repo_and_goes_nowhere_else(uploader, llama, capfd):
    repo = uploader.publish(llama, token=SECRET)
    assert (await uploader.refusal(repo)).code == "repo_not_found"
    assert (await uploader.plan(repo, token=SECRET)).parameters
    uploaded = await uploader.upload(repo, token=f" {SECRET}\n")
    history = (await uploader.broker.events.state(uploader.last)).history
    files = [file.read_bytes() for file in (await uploader.fetch(uploaded)).iterdir()]
    written = [await uploader.log(), *capfd.readouterr(), *map(str, history), *map(str, files)]
    assert not [text for text in written if SECRET in text]
    assert {request.authorization for request in uploader.hub.requests if request.is_weights} == {None}


async def test_a_token_that_cannot_be_sent_or_is_refused_is_not_quoted(uploader, llama):
    repo = uploader.publish(llama)
    failures = [await uploader.refusal(repo, token=f"{SECRET}\nsecond line")]
    uploader.hub.fail("/api/", 401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
    failures.append(await uploader.refusal(repo, token=SECRET))
    assert [(failed.code, SECRET in str(failed)) for failed in failures] == [("token_refused", False)] * 2


@pytest.mark.parametrize("shards", [1, 3])
async def test_reuse_gives_nobody_a_model_that_they_cannot_read(uploader, llama, shards):
    save_weights(llama, load_weights(llama), shards)
    await uploader.upload(uploader.publish(llama, token=SECRET, gated=True), token=SECRET)
    for token in (None, "hf_another"):
        assert (await uploader.refusal("owner/model", token=token, developer_uid="eve")).code == "repo_gated"
    assert (await uploader.upload("owner/model", token=SECRET)).reused


async def test_a_stored_credential_serves_only_its_organizations_and_developers(uploader, llama):
    credential = Credential(token=SECRET, organizations=["ACME"], developers=["ann"])
    await Buckets(uploader.broker).credentials.put("acme", credential)
    for repo, developer in (("acme/model", "bob"), ("acme-labs/model", "ann")):
        failed = await uploader.refusal(uploader.publish(llama, repo, token=SECRET), developer_uid=developer)
        assert (failed.code, tokens_sent(uploader.hub)) == ("repo_not_found", {None})
    assert (await uploader.plan("acme/model", developer_uid="ann")).parameters


async def test_the_machines_own_logins_are_the_admins_alone(uploader, llama, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login admin password {SECRET}\n")
    repo = uploader.publish(llama, token=SECRET)
    assert (await uploader.refusal(repo, developer_uid="bob")).code == "repo_not_found"
    assert tokens_sent(uploader.hub) == {None}
    assert (await uploader.plan(repo)).parameters


async def test_a_folder_has_to_be_under_a_root_unless_the_admin_may_read_any(driver, llama, tmp_path):
    root = tmp_path / "shared"
    inside = shutil.copytree(llama, root / "model")
    (root / "link").symlink_to(llama)
    async with driver.running(local_roots=[root], admin_reads_any_folder=True):
        await driver.upload(llama)
        assert (await driver.plan(inside, developer_uid="bob")).parameters
        for outside in (llama, root / "link", f"{root}/../llama", tmp_path / "shared-not", tmp_path / "absent"):
            assert (await driver.refusal(outside, developer_uid="bob")).code == "folder_not_allowed"
        assert (await driver.refusal(root / "absent", developer_uid="bob")).code == "folder_not_found"

        # Every file is a link to what the admin has just had hashed and stored.
        linked = shutil.copytree(llama, root / "linked", copy_function=os.symlink)
        assert (await driver.refusal(linked, developer_uid="bob")).code == "unsafe_file_name"
    async with driver.running():
        assert (await driver.refusal(llama)).code == "folder_not_allowed"


async def test_a_model_is_marked_private_as_its_repo_is_and_held_to_its_keys_quota(uploader, llama):
    assert (await uploader.upload(uploader.publish(llama, "owner/closed", token=SECRET), token=SECRET)).private
    public = await uploader.upload(uploader.publish(llama, "owner/open"))
    assert (public.private, public.reused) == (False, True)
    await uploader.upload("owner/open", max_parameters=public.size.parameters)
    refusal = await uploader.refusal("owner/open", max_parameters=1000)
    assert (refusal.code, "the key's quota is 1,000" in refusal.message) == ("quota_exceeded", True)


@pytest.mark.slow
async def test_an_encrypted_credential_opens_its_repo_and_with_a_wrong_key_only_its_users_wait(driver, llama):
    key, stored = SecretStr("k" * 32), Credential(token=SECRET, organizations=["acme"], developers=["admin"])
    await Buckets(driver.broker).credentials.put("ours", TokenCipher(key).encrypted(stored))
    async with driver.running(token_key=SecretStr("x" * 32), max_attempts=1):
        waiting = await driver.submit(driver.publish(llama, "acme/private", token=SECRET))
        await driver.upload(driver.publish(llama, "other/public"))
        assert "MODELYARD_TOKEN_KEY" in await driver.log(waiting)
    async with driver.running(token_key=key):
        assert (await driver.outcome(waiting)).reused
