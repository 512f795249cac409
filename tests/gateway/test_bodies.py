"""How the gateway reads a body, whatever the route."""

import json

WRONG_KEY = {"Authorization": "Bearer wrong"}


async def test_json_is_read_under_any_content_type_with_a_bom_or_left_out(api):
    name = await api.submit()
    for content_type in ("application/json", "application/x-www-form-urlencoded", "text/plain"):
        options = {"data": b'\xef\xbb\xbf{"replicas": 2}', "headers": {"Content-Type": content_type}}
        assert (await api.ok("POST", f"/models/{name}/scale", **options))["replicas"] == 2
    assert (await api.ok("POST", f"/models/{name}/pin"))["pinned"]
    assert (await api.call("POST", f"/models/{name}/scale"))[1]["error"]["message"] == "replicas is required."


async def test_the_key_and_its_role_are_checked_before_the_body(api, key_for):
    developer = await key_for("developer")
    for body in (b"{", b" " * (2**20 + 1)):
        for path in ("/keys", "/models/import", "/arena/battles"):
            assert await api.refused("POST", path, data=body, headers=WRONG_KEY) == (401, "unauthorized")
            assert await api.refused("POST", path, data=body, **developer) == (403, "forbidden")


async def test_each_limit_holds_to_the_byte(api):
    cases = [
        ("/keys", {"name": "padded"}, 2**20),
        ("/models/submit", {"model_repo": "owner/model"}, 256 * 1024),
        ("/arena/battles", [], 8 * 2**20),
    ]
    for path, body, limit in cases:
        await api.ok("POST", path, data=json.dumps(body).ljust(limit))
        status, answer = await api.call("POST", path, data=json.dumps(body).ljust(limit + 1))
        assert (status, answer["error"]["code"]) == (413, "too_large")
        assert f"{limit // 1024} KiB" in answer["error"]["message"]
