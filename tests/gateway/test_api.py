import asyncio
import json
from datetime import UTC, datetime

from modelyard.broker.streams import topology
from modelyard.domain.submissions import events as ev
from modelyard_gateway.records.build_record import model_size, record_of
from tests.support.buckets import Buckets
from tests.support.samples import serving, state_of, submitted, uploaded
from tests.support.waiting import eventually

HI = {"chat_history": [{"sender": "user", "message": "hi"}]}


async def test_scale_and_pin_show_in_the_record_with_the_deployers_alert(api, installation):
    await installation.upload("a")
    assert await api.ok("POST", "/models/a/scale", {"replicas": 2}) == {"submission_id": "a", "replicas": 2}
    assert await api.ok("POST", "/models/a/pin") == {"submission_id": "a", "pinned": True}
    for body in ({"replicas": 0}, {"replicas": 65}, {"replicas": True}, {}):
        assert await api.refused("POST", "/models/a/scale", body) == (422, "invalid_request")
    async with installation.services("deployer", engine_memory=5 * 2**30):
        await installation.event("a", ev.Failed)
    assert await api.refused("POST", "/models/a/scale", {"replicas": 1}) == (409, "not_serving")

    await installation.upload("b")
    async with installation.services("deployer", engine_memory=4 * 2**30):
        await installation.event("b", ev.Deployed)
        await api.ok("POST", "/models/b/pin")
        await api.ok("POST", "/models/b/scale", {"replicas": 2})
        await installation.condition("b", 1, "no_room")
        record = await api.ok("GET", "/models/b")
    assert (record["replicas"], record["ready_replicas"], record["pinned"]) == (2, 1, True)
    assert record["alert"]["code"] == "no_room"


async def test_errors_have_one_shape(api):
    async def endless():
        for _ in range(100):
            yield b" " * 4096

    assert await api.refused("GET", "/nothing") == (404, "not_found")
    assert await api.refused("GET", "/models/*") == (404, "not_found")
    assert await api.refused("DELETE", "/models/a") == (405, "method_not_allowed")
    assert await api.refused("GET", "/models/?status=done") == (422, "invalid_request")
    assert await api.refused("POST", "/models/submit", {"model": "a/b"}) == (422, "invalid_submission")
    assert await api.refused("POST", "/models/submit", data=b"{") == (422, "unreadable_submission")
    assert await api.refused("POST", "/models/inspect", {"model_repo": "a/b"}) == (503, "service_unavailable")
    assert await api.refused("POST", "/models/submit", data=endless()) == (413, "too_large")
    assert await api.ok("GET", "/models/") == {}


async def test_concurrent_submissions_get_consecutive_versions(api, installation):
    await installation.broker.events.append("owner-model_v7", submitted())
    await installation.broker.events.append("owner-model_v9", ev.TeardownRequested())
    ids = await asyncio.gather(*(api.submit() for _ in range(5)))
    assert set(ids) == {f"owner-model_v{number}" for number in (8, 10, 11, 12, 13)}
    assert await api.submit(model_repo="owner/Model") == "owner-model_v14"


async def test_a_new_record_is_null_where_nothing_is_measured_and_says_what_it_waits_for(api):
    record = await api.ok("GET", f"/models/{await api.submit(model_repo='an-owner/a-rather-long-name')}")
    assert (record["status"], record["stage"]) == ("pending", "queued")
    assert record["progress"]["detail"] == "No uploader is running."
    assert (record["model_group"], record["is_internal_developer"]) == ("an-owner/a-rather-long-n", True)
    assert (record["submission_type"], record["ranking_group"], record["best_of"]) == ("basic", "single", 8)
    unknown = ("celo_rating", "family_friendly_score", "num_battles", "latencies", "model_size", "stress", "error")
    assert [record[field] for field in unknown] == [None] * len(unknown)


def test_the_record_takes_its_figures_from_the_events():
    record = record_of(
        state_of(*serving()[:4], ev.Profiled(throughput_3p7s=1.2), ev.Scored(family_friendly_score=0.9)), None
    )
    assert (record.stage, record.model_size, str(record.us_pacific_date)) == ("serving", "135M", "2026-03-09")
    assert (record.throughput_3p7s, record.family_friendly_score, record.stress.requests) == (1.2, 0.9, 5)
    assert [model_size(count) for count in (12_772_070_400, 24_096_691_200, 999_700_000)] == ["13B", "24B", "1B"]


async def test_lists_filter_and_page(api, installation):
    ids = [await api.submit() for _ in range(3)]
    middle = datetime.now(UTC).isoformat()
    ids += [await api.submit(model_repo="other/model") for _ in range(2)]
    await installation.broker.events.append(ids[1], ev.Failed(code="gated"))
    seen, path = [], "/models/?limit=2"
    while path:
        seen.append(list(await api.ok("GET", path)))
        path = "Link" in api.headers and "/models/?" + api.headers["Link"].split("?")[1].split(">")[0]
    assert seen == [[ids[4], ids[3]], [ids[2], ids[1]], [ids[0]]]
    assert await api.ok("GET", "/models/?status=failed&error_code=gated") == {ids[1]: "failed"}
    assert list(await api.ok("GET", "/models/", params={"since": middle})) == [ids[4], ids[3]]
    assert list(await api.ok("GET", "/models/", params={"until": middle, "status": "pending"})) == [ids[2], ids[0]]
    assert list(await api.ok("GET", "/models/?model_repo=other/model")) == [ids[4], ids[3]]


async def test_a_resubmit_keeps_the_choices_and_takes_overrides(api, installation):
    first = await api.submit(revision="dev", generation_params={"top_k": 5})
    assert await api.refused("POST", f"/models/{first}/resubmit?same_revision=true") == (409, "not_replayable")
    assert await api.refused("POST", f"/models/{first}/resubmit", {"replicas": 0}) == (422, "invalid_submission")
    await installation.broker.events.append(first, uploaded())
    assert await api.ok("POST", f"/models/{first}/resubmit?dry_run=true") == {"submission_id": None}
    again = await api.ok("POST", f"/models/{first}/resubmit?same_revision=true", {"generation_params": {"best_of": 2}})
    event = (await installation.broker.events.state(again["submission_id"])).require(ev.Submitted)
    assert event.as_given() == {
        "model_repo": "owner/model",
        "revision": "c" * 40,
        "generation_params": {"top_k": 5, "best_of": 2},
    }
    assert (again["submission_id"], event.replay_of) == ("owner-model_v2", first)
    assert list(await api.ok("GET", "/models/?replayed=false")) == ["owner-model_v2"]


async def test_a_token_is_kept_out_of_events_and_answers(api, installation):
    broker = installation.broker
    first = await api.submit(hf_auth_token="hf_secret")
    await api.ok("POST", f"/models/{first}/resubmit")
    await api.ok("POST", f"/models/{first}/resubmit", {"model_repo": "strangers/model"})
    await api.ok("PUT", "/credentials/team", {"token": "hf_secret", "organizations": ["owner"]})
    assert [row.token for row in (await Buckets(broker).tokens.items()).values()] == ["hf_secret"] * 2
    assert all([b"hf_secret" not in (await broker.js.get_msg(topology.EVENTS, seq)).data for seq in (1, 2, 3)])
    await broker.js.publish("modelyard.submitted.bare", b'{"model_repo": "a/b", "hf_auth_token": "hf_secret"}')
    paths = [f"/models/{first}", f"/models/{first}/events", "/models/bare", "/models/bare/events", "/credentials"]
    assert "hf_secret" not in json.dumps([await api.ok("GET", path) for path in paths])
    await api.ok("DELETE", "/credentials/team")
    assert await api.ok("GET", "/credentials") == {}


async def test_chat_is_for_deployed_models_only(api, installation):
    async with installation.services("deployer", "checker"):
        installation.orders.give("a", "slow")
        await installation.upload("a")
        await installation.upload("scorer", kind="scorer")
        assert await api.refused("POST", "/models/a/chat", HI) == (409, "not_serving")
        installation.orders.lift("a", "slow")
        await installation.event("a", ev.Checked)
        await installation.event("scorer", ev.Checked)
        reply = await api.ok("POST", "/models/a/chat", HI | {"bot_name": "B"})
        assert [one["score"] for one in reply.pop("candidates")] == [0, -1, -1, -2, -3, -4, -5, -6]
        assert reply == {
            "model_input": "B's Persona: \n####\n\n<START>\nUser: hi\nB:",
            "model_output": "reply 1",
            "model_name": "a",
            "submission_id": "a",
            "reward_model": "logprob",
            "degraded": None,
            "reasoning_content": None,
            "dropped_input_tokens": 0,
            "output_limit_lowered": False,
        }
        assert await api.refused("POST", "/models/scorer/chat", HI) == (409, "not_a_chat_model")
        assert await api.refused("POST", "/models/a/chat", {"history": []}) == (422, "invalid_request")

        installation.orders.give("a", "hang")
        before = len(installation.orders.requests("a"))
        in_flight = asyncio.create_task(api.ok("POST", "/models/a/chat", HI))
        await eventually(lambda: len(installation.orders.requests("a")) > before)
        assert await api.refused("POST", "/models/a/chat", HI) == (429, "too_many_chats")
        installation.orders.lift("a", "hang")
        await in_flight

        assert (await api.ok("GET", "/models/a/deactivate"))["status"] == "inactive"
        assert await api.refused("POST", "/models/a/chat", HI) == (409, "not_serving")


async def test_without_nats_the_gateway_says_so_at_once_and_recovers(api, nats):
    async def is_ready():
        return (await api.call("GET", "/readyz"))[0] == 200

    nats.stop()
    assert await api.refused("GET", "/readyz") == (503, "broker_unavailable")
    assert await api.refused("POST", "/models/submit", {"model_repo": "a/b"}) == (503, "broker_unavailable")
    assert await api.ok("GET", "/healthz") == {"status": "ok"}
    nats.start()
    await eventually(is_ready)
    assert await api.submit() == "owner-model_v1"
