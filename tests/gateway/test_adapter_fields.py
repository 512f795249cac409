"""An adapter's fields in records, lists, resubmits and pages."""

from modelyard.domain.submissions import events as ev
from modelyard.parsing.submissions import read_fields, validate
from modelyard_cli.output import show_record
from modelyard_gateway.web.form.values import request_of, values_of
from tests.gateway.test_pages import signed_in
from tests.support import samples

ADAPTER = ev.Adapter(
    artifact=ev.ArtifactRef(address="cd" * 16, generation=1), uri="s3://a/", rank=4, parameters=8, parameters_per_rank=2
)
ATTACHED = {
    "adapter": ADAPTER,
    "served_as": ev.ServedAs(mode="attach", reason="It's exact."),
    "base_repo": "maker/base",
    "base_commit": "b" * 40,
}


async def upload(installation, name, **fields):
    for event in (samples.submitted(), samples.uploaded(**fields)):
        await installation.broker.events.append(name, event)


async def test_records_lists_and_pages_show_the_base(api, installation, capsys):
    await upload(installation, "whole")
    await upload(installation, "attached", **ATTACHED)
    pending = await api.submit(base_repo="hf.co/maker/base/tree/v2", adapter_mode="merge")
    assert list(await api.ok("GET", "/models/?base_repo=Maker/Base")) == [pending, "attached"]
    whole, record, asked = [await api.ok("GET", f"/models/{name}") for name in ("whole", "attached", pending)]
    assert (whole["adapter_mode"], whole["served_as"], whole["base_repo"]) == ("auto", None, None)
    assert (asked["adapter_mode"], asked["base_repo"], asked["base_revision"]) == ("merge", "maker/base", "v2")
    assert (record["served_as"]["mode"], record["base_commit"]) == ("attach", "b" * 40)
    assert record["artifact"]["adapter_uri"] == ADAPTER.uri
    assert (await api.ok("GET", f"/models/{await api.submit(base_repo='/runs/base')}"))["private"]

    capsys.readouterr()
    show_record(record)
    printed = capsys.readouterr().out
    assert ("served_as: " in printed, validate(read_fields(printed.encode())).base_repo) == (True, "maker/base")
    async with signed_in(api) as browser:
        await browser.call("GET", "/?base_repo=maker/base")
        assert ("/ui/models/attached" in browser.text, "/ui/models/whole" in browser.text) == (True, False)
        await browser.call("GET", "/ui/models/attached")
        assert "attached adapter" in browser.text
        await browser.call("GET", f"/ui/models/{pending}/resubmit")
        for name in ("adapter_mode", "base_repo", "base_revision", "dedicated"):
            assert f'name="{name}"' in browser.text


async def test_the_same_revision_is_also_that_of_the_base(api, installation):
    async def again(name, **changes):
        answer = await api.ok("POST", f"/models/{name}/resubmit?same_revision=true", changes)
        return (await installation.broker.events.state(answer["submission_id"])).require(ev.Submitted)

    await upload(installation, "hub", **ATTACHED)
    pinned = await again("hub")
    assert (pinned.revision, pinned.base_revision, pinned.artifact_of) == ("c" * 40, "b" * 40, None)
    assert (await again("hub", base_repo="maker/other")).base_revision is None
    assert (await again("hub", model_repo="owner/other")).base_revision is None
    async with signed_in(api) as browser:
        assert await browser.post("/ui/models/hub/resubmit", model_repo="owner/model", same_revision="on") == 303
        assert (await api.ok("GET", browser.headers["Location"].removeprefix("/ui")))["base_revision"] == "b" * 40

    await upload(installation, "folder", **ATTACHED | {"base_repo": "/runs/base", "base_commit": None})
    assert (await again("folder", adapter_mode="attach")).artifact_of == "folder"
    for changes in ({"adapter_mode": "merge"}, {"base_repo": "maker/base"}):
        assert await api.refused("POST", "/models/folder/resubmit?same_revision=true", changes) == (
            409,
            "not_replayable",
        )


def test_the_form_keeps_the_fields_of_adapters_and_engines():
    asked = samples.submitted(adapter_mode="merge", base_repo="maker/base", base_revision="v2", dedicated=True)
    assert request_of(values_of(asked)).as_given() == asked.as_given()
