"""A submission's `calibration` under the roles, in records and pages, and its memory in the deployer's ledger."""

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.engines.ledger import Ledger, Reservation, upload_entry
from modelyard.domain.engines.sizing import GIB, Need
from modelyard.domain.submissions import events as ev
from modelyard.parsing.submissions import read_fields, validate
from modelyard_cli.output import show_record
from tests.gateway.test_pages import signed_in
from tests.support import samples
from tests.support.waiting import eventually

GPTQ = {"model_repo": "owner/model", "quantization_mode": "w4a16_gptq"}
USED = ev.Calibration(dataset="chats", digest="d", conversations=20, tokens=1234, seed=0, libraries="llmcompressor 1")


async def test_only_its_owner_calibrates_on_a_dataset_and_the_result_is_private(api, key_for):
    async def submitted(path, body, **key):
        name = (await api.ok("POST", path, body, **key))["submission_id"]
        return name, (await api.ok("GET", f"/models/{name}"))["private"]

    ann, bob, on_chats = await key_for("ann"), await key_for("bob"), GPTQ | {"calibration": "chats"}
    await api.ok("PUT", "/datasets/chats", data=b"Hello?\n", **ann)
    for path in ("/models/submit", "/models/inspect"):
        for key in (bob, {}):
            assert await api.refused("POST", path, on_chats, **key) == (404, "not_found")
    name, is_private = await submitted("/models/submit", on_chats, **ann)
    assert (is_private, await api.refused("GET", f"/models/{name}", **bob)) == (True, (404, "not_found"))
    # The admin's resubmit stays Ann's, and so does its dataset.
    assert (await submitted(f"/models/{name}/resubmit", {}))[1] is True
    assert (await submitted(f"/models/{name}/resubmit", {"quantization_mode": "fp8"}, **ann))[1] is False
    assert (await submitted("/models/submit", GPTQ, **ann))[1] is False
    public, _ = await submitted("/models/submit", GPTQ | {"private": False}, **ann)
    assert (await submitted(f"/models/{public}/resubmit", {"calibration": "chats"}, **ann))[1] is True


async def test_records_and_pages_say_what_a_model_was_calibrated_on(api, installation, capsys):
    asked = samples.submitted(model_repo="/runs/a", quantization_mode="w4a16_gptq", calibration="chats")
    for event in (asked, samples.uploaded(quantization="w4a16_gptq", calibrated_on=USED, commit=None)):
        await installation.broker.events.append("a", event)
    record = await api.ok("GET", "/models/a")
    assert (record["calibration"], record["calibrated_on"]) == ("chats", USED.model_dump())
    capsys.readouterr()
    show_record(record)
    assert validate(read_fields(capsys.readouterr().out.encode())).calibration_dataset == "chats"

    # Its stored weights need no dataset, but cannot get another one.
    await api.ok("POST", "/models/a/resubmit?same_revision=true", {})
    refusal = await api.refused("POST", "/models/a/resubmit?same_revision=true", {"calibration": "default"})
    assert refusal[1] == "not_replayable"
    async with signed_in(api) as browser:
        await browser.call("GET", "/ui/models/a")
        assert "20 conversations of chats (1,234 tokens)" in browser.text
        await browser.call("GET", "/ui/models/a/resubmit")
        assert 'name="calibration" type="text" value="chats"' in browser.text


async def test_an_upload_queues_with_the_engines_and_its_memory_is_freed_if_its_uploader_dies(api, installation):
    buckets, name = installation.buckets, upload_entry("b")

    async def ledger():
        return await buckets.ledger.get(SINGLE_ROW) or Ledger()

    async def waiting(submission_id, text):
        progress = await installation.broker.journal.progress(submission_id)
        return progress and progress.activity == "waiting" and text in progress.detail

    async def placed():
        return (await ledger()).find(name).devices

    await installation.broker.events.append("b", samples.submitted())
    claim = await buckets.claims.take("upload", "b")
    entry = Reservation(engine_id=name, need=Need(1, 2 * GIB, 0), replicas=1, since=0)
    async with installation.services("deployer", engine_memory=3 * GIB):
        await installation.serve("a")
        await buckets.ledger.change(SINGLE_ROW, lambda old: old.with_(entry))
        await eventually(lambda: waiting("b", "In use by a"))
    async with installation.services("deployer", engine_memory=3 * GIB, evict_after=0):
        assert await eventually(placed) == [["cpu"]]
        await installation.upload("c")
        await eventually(lambda: waiting("c", "In use by upload/b"))
        async with signed_in(api) as browser:
            await browser.call("GET", "/ui/system")
            assert 'the upload of <a class="id" href="/ui/models/b">' in browser.text
        await claim.hand_back()
        await installation.event("c", ev.Deployed)
    assert (await ledger()).find(name) is None
