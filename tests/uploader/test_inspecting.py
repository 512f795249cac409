"""`inspect` through a gateway and an uploader: it accepts only what would be accepted."""

import aiohttp
import pytest

from tests.gateway.conftest import Api
from tests.support.installation import KEY
from tests.support.models import tiny_scorer


@pytest.mark.slow
async def test_inspect_refuses_for_the_scorer_the_quota_and_the_evaluation(uploader, installation, llama, tmp_path):
    model = {"model_repo": uploader.publish(llama)}
    scorer = uploader.publish(tiny_scorer(tmp_path / "scorer"), "owner/scorer", token="hf_secret")
    url, headers = f"http://127.0.0.1:{installation.settings.port}", {"Authorization": f"Bearer {KEY}"}
    async with installation.services("gateway"), aiohttp.ClientSession(url, headers=headers) as session:
        api = Api(session, installation.settings)

        async def objection(key=KEY, **fields):
            verdict = await api.ok(
                "POST", "/models/inspect", model | fields, headers={"Authorization": f"Bearer {key}"}
            )
            assert (verdict["accepted"], verdict["plan"]["kind"]) == (verdict["error"] is None, "chat")
            return verdict["error"] and verdict["error"]["code"]

        assert await objection(reward_repo=scorer, hf_auth_token="hf_secret") is None
        assert await objection(reward_model="nobody") == "scorer_not_found"
        assert await objection(reward_repo="owner/scorrer") == "scorer_failed"
        assert await objection(reward_repo=model["model_repo"]) == "not_a_scorer"
        assert await objection(alias="prod", evaluate={"dataset": "absent"}) == "not_found"
        limited = (await api.ok("POST", "/keys", {"name": "dev", "quota": {"max_live": 1}}))["key"]
        assert await objection(limited, replicas=2) == "quota_exceeded"
        assert await api.ok("GET", "/models/") == {}

        # A live scorer is reused, so its repo need not be readable any more.
        await uploader.upload(scorer, token="hf_secret")
        assert await objection(reward_repo=scorer) is None
