"""The same files are never prepared twice."""

from modelyard.domain.submissions import events as ev
from tests.support.buckets import Buckets
from tests.support.models import edit_json, load_weights, save_weights
from tests.support.waiting import eventually


async def test_a_resubmit_a_readme_commit_and_a_renamed_copy_need_no_weights_and_no_examination(
    driver, llama, monkeypatch
):
    async with driver.running():
        first = await driver.upload(driver.publish(llama))
    (llama / "README.md").write_text("Now with a model card")
    driver.hub.requests.clear()
    tasks = driver.watch_tasks(monkeypatch)
    async with driver.running():
        again = [await driver.upload("owner/model")]
        again += [await driver.upload(driver.publish(llama, repo)) for repo in ("owner/model", "other/copy")]
    assert all(found == first.model_copy(update={"reused": True, "commit": found.commit}) for found in again)
    assert len({found.commit for found in again}) == 3
    assert (driver.hub.weight_bytes, tasks) == (0, ["read_chat_template"])
    assert len((await Buckets(driver.broker).artifacts.get(first.artifact.address)).users) == 4


async def test_whatever_changes_the_result_changes_the_address(uploader, llama):
    found = [await uploader.upload(uploader.publish(llama), quantization_mode=mode) for mode in ("none", "fp8")]
    edit_json(llama / "tokenizer_config.json", eos_token="<|endoftext|>")
    found.append(await uploader.upload(uploader.publish(llama)))
    save_weights(llama, {name: -value for name, value in load_weights(llama).items()}, 3)
    found.append(await uploader.upload(uploader.publish(llama)))
    assert len({uploaded.artifact.address for uploaded in found}) == 4


async def test_a_folder_is_known_by_its_contents(driver, llama):
    async with driver.running(admin_reads_any_folder=True):
        pushed = await driver.upload(driver.publish(llama))
        assert (await driver.upload(llama)).artifact == pushed.artifact
        assert (await driver.plan(llama)).reused
        save_weights(llama, {name: -value for name, value in load_weights(llama).items()}, 3)
        assert not (await driver.upload(llama)).reused


async def two_at_once(uploader, llama):
    uploader.hub.hold_weights()
    builder = await uploader.submit(uploader.publish(llama))
    await eventually(lambda: uploader.hub.held)
    waiter = await uploader.submit(uploader.publish(llama, "other/copy"))

    async def is_waiting():
        return "waiting to reuse" in await uploader.log(waiter)

    await eventually(is_waiting)
    return builder, waiter


async def test_two_submissions_at_once_do_the_work_once(uploader, llama):
    ids = await two_at_once(uploader, llama)
    uploader.hub.release_weights()
    built, reused = [await uploader.outcome(submission_id) for submission_id in ids]
    assert (built.reused, reused.reused, built.artifact) == (False, True, reused.artifact)
    assert len(uploader.hub.downloads) == 3


async def test_the_one_that_waits_takes_over_when_the_builder_is_torn_down(uploader, llama):
    builder, waiter = await two_at_once(uploader, llama)
    await uploader.broker.events.append(builder, ev.TeardownRequested())
    await eventually(lambda: len(uploader.hub.downloads) > 2)
    uploader.hub.release_weights()
    uploaded = await uploader.outcome(waiter)
    assert not uploaded.reused
    assert load_weights(llama).keys() <= load_weights(await uploader.fetch(uploaded)).keys()


async def test_an_artifact_that_lost_a_file_is_built_again(uploader, llama):
    first = await uploader.upload(uploader.publish(llama))
    manifest = uploader.store.manifest(first.artifact)
    for lost in ("model-00002-of-00003.safetensors", "modelyard-manifest.json"):
        uploader.store.remove(first.artifact, lost)
        assert not (await uploader.plan("owner/model")).reused
        again = await uploader.upload("owner/model")
        assert (again.reused, uploader.store.manifest(again.artifact)) == (False, manifest)


async def test_an_artifact_that_is_being_deleted_is_built_again_as_a_new_generation(uploader, llama):
    first = await uploader.upload(uploader.publish(llama))
    await Buckets(uploader.broker).artifacts.leave(first.artifact.address, uploader.last)
    await Buckets(uploader.broker).artifacts.condemn_if_expired(first.artifact.address, retention=0)
    second = await uploader.upload("owner/model")
    uploader.store.delete(first.artifact)
    assert (second.reused, second.artifact.generation) == (False, 2)
    assert load_weights(await uploader.fetch(second))


async def test_the_operators_quantized_copy_stands_in_where_it_fits(driver, llama):
    async with driver.running(quantized_copy_pattern="MyOrg/{name}-FP8"):
        commit = driver.hub.add("owner/model", llama)
        own = await driver.upload("owner/model")
        assert (own.quantized_copy, "MyOrg/model-FP8 does not exist" in await driver.log()) == (None, True)

        copy = await driver.fetch(own)
        driver.publish(copy, "MyOrg/model-FP8")
        driver.hub.requests.clear()
        used = await driver.upload("owner/model")
        assert (used.quantized_copy, used.commit, used.quantization) == ("MyOrg/model-FP8", commit, "fp8")
        assert driver.hub.downloads
        assert not [r for r in driver.hub.requests if r.path.startswith("/owner/") and r.path.endswith("safetensors")]
        for fields in ({"quantization_mode": "none"}, {"quantization_mode": "w8a8"}, {"revision": commit}):
            assert (await driver.plan("owner/model", **fields)).quantized_copy is None

        driver.publish(llama, gated=True, token="hf_member")
        assert (await driver.refusal("owner/model")).code == "repo_gated"
