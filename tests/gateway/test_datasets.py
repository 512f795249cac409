"""Datasets through the gateway, with a real NATS and a real S3."""

import asyncio
import json
from datetime import UTC, datetime

import pytest

from modelyard.artifacts.evaluation_store import EXAMPLES, EvaluationStore, replies
from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.datasets import Datasets
from modelyard.broker.buckets.evaluations import Evaluations
from modelyard.domain.evaluations.dataset import MAX_BYTES
from modelyard.domain.evaluations.evaluation import Evaluation, JudgeRef
from modelyard.domain.evaluations.records import StoredReply
from modelyard_gateway.datasets import routes
from tests.gateway.test_keys import another_gateway
from tests.support.installation import KEY
from tests.support.waiting import eventually


def prompts(count, word="Question"):
    return {"data": "".join(f"{word} {number}\n" for number in range(count)).encode()}


@pytest.fixture
def stored(installation):
    async def keys():
        prefix = f"{installation.store.installation}/datasets/"
        return await asyncio.to_thread(lambda: [key for key, _ in installation.store.listed(prefix)])

    return keys


async def evaluation_on(installation, name):
    """An open evaluation of the admin's dataset, which has stored some replies."""
    broker = installation.broker
    dataset = await Datasets(broker.bucket(catalog.DATASETS)).find("admin", name)
    await EvaluationStore(installation.store).write(dataset, replies("a"), 0, [StoredReply(text="Hi")])
    fields = {"developer_uid": "admin", "models": ["a"], "baseline": "a", "judge": JudgeRef(kind="likelihood")}
    evaluation = Evaluation(evaluation_id=f"of-{name}", created=datetime.now(UTC), dataset=dataset, **fields)
    return await Evaluations(broker.bucket(catalog.EVALUATIONS), broker.events).create(evaluation)


async def test_a_dataset_is_its_owners_and_within_their_quota(api, key_for, stored):
    owner, stranger = await key_for("owner", max_dataset_bytes=4000), await key_for("stranger")
    added = await api.ok("PUT", "/datasets/mine", **prompts(20), **owner)
    assert (added["rows"], added["developer_uid"], 2000 < added["size"] < 4000) == (20, "owner", True)
    assert (await api.ok("PUT", "/datasets/mine", **prompts(20), **owner)) == added
    assert len((await api.ok("GET", "/datasets/mine?sample=5", **owner))["sample"]) == 5
    assert await api.ok("GET", "/datasets", **stranger) == []
    for method, key in (("GET", stranger), ("DELETE", stranger), ("GET", {})):
        assert await api.refused(method, "/datasets/mine", **key) == (404, "not_found")
    assert await api.refused("DELETE", "/datasets/mine?developer_uid=owner", **stranger) == (403, "forbidden")

    assert await api.refused("PUT", "/datasets/more", **prompts(20, "Other"), **owner) == (403, "quota_exceeded")
    await api.ok("PUT", "/datasets/mine", **prompts(20, "Other"), **owner)
    await api.ok("PUT", "/datasets/same", **prompts(20, "Other"), **owner)
    await api.ok("PUT", "/datasets/mine", **prompts(20, "Other"), **stranger)
    listed = [(one["developer_uid"], one["name"]) for one in await api.ok("GET", "/datasets")]
    assert listed == [("owner", "mine"), ("owner", "same"), ("stranger", "mine")]
    for name in ("mine", "same"):
        await api.ok("DELETE", f"/datasets/{name}?developer_uid=owner")
    assert len(await stored()) == 2
    assert (await api.ok("GET", "/datasets/mine", **stranger))["rows"] == 20
    assert (await api.ok("GET", "/datasets/default", **owner))["rows"] == 128


async def test_content_goes_with_its_last_name_and_takes_its_replies_and_open_evaluations(api, installation, stored):
    for name in ("one", "two"):
        await api.ok("PUT", f"/datasets/{name}", **prompts(3))
    await evaluation_on(installation, "one")
    assert ((await api.ok("DELETE", "/datasets/one"))["cancelled"], len(await stored())) == ([], 2)
    added = await api.ok("PUT", "/datasets/two", **prompts(4))
    assert (added["replaced"], added["cancelled"], len(await stored())) == (True, ["of-one"], 1)
    await evaluation_on(installation, "two")
    assert ((await api.ok("DELETE", "/datasets/two"))["cancelled"], await stored()) == (["of-two"], [])
    rows = await installation.broker.bucket(catalog.EVALUATIONS).items()
    assert [(one.status, one.error.code) for one in rows.values()] == [("cancelled", "dataset_missing")] * 2


async def test_a_removal_that_was_cut_short_is_finished_by_a_repeat_or_by_the_next_gateway(api, installation, stored):
    await api.ok("PUT", "/datasets/kept", **prompts(1))
    kept, names = await stored(), Datasets(installation.broker.bucket(catalog.DATASETS))

    async def cut_short():
        await api.ok("PUT", "/datasets/gone", **prompts(2))
        await names.remove(await names.find("admin", "gone"))
        assert await stored() != kept

    async def is_clean():
        return await stored() == kept

    await cut_short()
    assert (await api.refused("DELETE", "/datasets/gone"), await stored()) == ((404, "not_found"), kept)
    await cut_short()
    async with another_gateway(installation):
        await eventually(is_clean)


async def test_bad_files_store_nothing(api, stored, monkeypatch):
    bad = {"data": b'{"prompt": "a"}\n{"promt": "b"}\n'}
    status, answer = await api.call("PUT", "/datasets/a", **bad)
    assert (status, "line 2: it has no messages" in answer["error"]["message"]) == (422, True)
    assert await api.refused("PUT", "/datasets/a", data=b"\n") == (422, "unreadable_dataset")
    assert await api.refused("PUT", "/datasets/a%20b", **prompts(1)) == (422, "invalid_request")

    # Neither answer waits for the body.
    for key, expected in (("wrong", b" 401 "), (KEY, b" 413 ")):
        reader, writer = await asyncio.open_connection("127.0.0.1", api.settings.port)
        head = f"PUT /datasets/a HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\nContent-Length: {MAX_BYTES + 1}"
        writer.write(f"{head}\r\n\r\n".encode())
        assert expected in await reader.readline()
        writer.close()

    async def without_a_length():
        yield prompts(100)["data"]

    monkeypatch.setattr(routes, "MAX_BYTES", 1000)
    assert await api.refused("PUT", "/datasets/a", data=without_a_length()) == (413, "too_large")
    assert (await api.ok("GET", "/datasets"), await stored()) == ([], [])
    added = await api.ok("PUT", "/datasets/a?skip_bad_rows=true", **bad)
    assert (added["rows"], [one["line"] for one in added["reading"]["bad_lines"]]) == (1, [2])


@pytest.mark.slow
async def test_a_file_over_the_usual_limit_of_a_body_is_read_in_another_process(api, installation):
    texts = [f"{number} {'é' * 15_000}" for number in range(40)]
    await api.ok("PUT", "/datasets/large", data=json.dumps(texts, ensure_ascii=False).encode())
    dataset = await Datasets(installation.broker.bucket(catalog.DATASETS)).find("admin", "large")
    blocks = [await EvaluationStore(installation.store).read(dataset, EXAMPLES, one) for one in range(dataset.blocks)]
    found = {one.row: one.chat.messages[0]["content"] for block in blocks for one in block}
    assert found == dict(enumerate(texts, 1))
