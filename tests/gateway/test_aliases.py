from modelyard.domain.submissions import events as ev
from tests.support.buckets import Buckets

HI = {"chat_history": [{"sender": "user", "message": "hi"}]}


async def test_an_alias_is_taken_for_an_id_and_a_move_holds_from_the_next_request(api, installation):
    async with installation.services("deployer"):
        for name in ("judge-1", "judge-2"):
            await installation.serve(name, kind="scorer")
        await api.ok("PUT", "/aliases/judge", {"submission_id": "judge-1"})
        for name in ("a", "b"):
            await installation.serve(name, asked={"reward_model": "judge"})
        for model, scorer in [("a", "judge-1"), ("b", "judge-2")] * 3:
            await api.ok("PUT", "/aliases/prod", {"submission_id": model})
            await api.ok("PUT", "/aliases/judge", {"submission_id": scorer})
            reply = await api.ok("POST", "/models/prod/chat", HI)
            assert (reply["submission_id"], reply["reward_model"]) == (model, scorer)
    record = await api.ok("GET", "/models/prod")
    assert (record["submission_id"], record["aliases"], record["scorer"]) == ("b", ["prod"], "judge-2")
    assert any("prod" in line["entry"] for line in record["logs"])
    assert await api.refused("POST", "/models/judge/teardown") == (409, "scorer_in_use")
    assert (await api.ok("POST", "/models/prod/teardown"))["submission_id"] == "b"

    for name, target, refusal in (
        ("a", "judge-1", (409, "alias_taken")),
        ("judge", "a", (409, "alias_taken")),
        ("next", "b", (409, "not_serving")),
        ("next", "nobody", (404, "not_found")),
        ("model_v2", "a", (422, "invalid_request")),
        ("a.b", "a", (422, "invalid_request")),
    ):
        assert await api.refused("PUT", f"/aliases/{name}", {"submission_id": target}) == refusal
    await api.ok("DELETE", "/aliases/prod")
    assert await api.ok("GET", "/aliases") == {"judge": "judge-2"}
    assert await api.refused("POST", "/models/prod/chat", HI) == (404, "not_found")


async def test_a_submission_takes_its_alias_once_serving_and_replaces_what_nothing_else_holds(api, installation):
    broker, logged, asked = installation.broker, installation.logged, {"alias": "prod", "replace": True}

    async with installation.services("deployer", "reaper", deactivation_grace=0):
        await installation.serve("first", asked=asked)
        await logged("first", "prod now names it")
        for name in ("slow", "second"):
            await installation.upload(name, asked=asked)
            await installation.event(name, ev.Deployed)
        assert await Buckets(broker).aliases.targets() == {"prod": "first"}

        await installation.pass_checks("second")
        await installation.event("first", ev.TornDown)
        await installation.pass_checks("slow")
        await logged("slow", "has since gone to second")

        await api.ok("POST", "/models/second/pin")
        await installation.serve("third", asked=asked)
        await logged("third", "second is not torn down, because it is pinned")
        # A move back by hand stands, even if the promotion is delivered again.
        await api.ok("PUT", "/aliases/prod", {"submission_id": "second"})
        await broker.events.wake("promote", "third")
        await logged("third", "has since gone to second")
    again = await api.ok("POST", "/models/third/resubmit")
    assert (await broker.events.state(again["submission_id"])).require(ev.Submitted).alias is None
    assert await api.refused("POST", "/models/submit", {"model_repo": "a/b", "replace": True}) == (
        422,
        "invalid_submission",
    )
