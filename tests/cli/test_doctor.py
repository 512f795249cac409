import asyncio

from modelyard_cli.doctor import examine
from tests.support import samples
from tests.support.evaluations import Evaluating
from tests.support.installation import KEY
from tests.support.waiting import eventually


async def test_a_service_that_is_scaled_to_zero_is_missed_only_when_work_waits(installation, monkeypatch):
    monkeypatch.setenv("MODELYARD_URL", f"http://127.0.0.1:{installation.settings.port}")
    monkeypatch.setenv("MODELYARD_API_KEY", KEY)

    async def stack():
        return (await asyncio.to_thread(examine))[-1]

    async def is_well():
        return (await stack()).ok

    async with installation.services("gateway", "deployer", "checker", "reaper", "arena"):
        await eventually(is_well)
        assert "0 uploader" in (await stack()).detail
        evaluating = Evaluating(installation.broker, installation.store)
        await evaluating.start("waits", await evaluating.dataset(1), ["a_v1"])
        assert (await stack())[1:3] == (False, "No evaluator is running.")
        await installation.broker.events.append("a_v1", samples.submitted())
        assert (await stack())[1:3] == (False, "No uploader is running.")
