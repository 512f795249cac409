"""The deployer and the reaper in the test's process, under the chart's roles, on a control plane without a node."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from modelyard.domain.submissions import events as ev
from modelyard.settings import Settings
from tests.support.chart import install_accounts
from tests.support.engine_pods import EnginePods
from tests.support.samples import HARDWARE
from tests.support.waiting import eventually


class Cluster(EnginePods):
    def __init__(self, installation, control_plane, namespace, kubectl, runtime):
        super().__init__(kubectl, installation.orders, runtime, installation.store.access)
        self.installation, self.control_plane, self.namespace = installation, control_plane, namespace
        self.workload = "inferenceservices" if runtime == "kserve" else "deployments"
        own = {"runtime": runtime, "hardware": HARDWARE, "engine_secret": "reader", "vllm_command": None}
        own["fetch_image"] = "modelyard:1"
        installation.settings = Settings(**dict(installation.settings) | own)

    @asynccontextmanager
    async def services(self, values=None, accounts=None, **changes):
        """Gives the deployer."""
        values = {"engines": {"runtime": self.runtime} | (values or {})}
        found = await asyncio.to_thread(install_accounts, self.control_plane, self.namespace, values)
        async with AsyncExitStack() as stack:
            for name in ("reaper", "deployer"):
                hosting = self.installation.services(
                    name, kubeconfig=found[(accounts or {}).get(name, name)], **changes
                )
                [service] = await stack.enter_async_context(hosting)
            yield service

    async def deploy(self, name, **options):
        await self.installation.upload(name, **options)
        await self.serve(name)
        return await self.installation.event(name, ev.Deployed)

    async def left(self, name):
        kinds = "deployments,replicasets,services,pods" + (",inferenceservices" if self.runtime == "kserve" else "")
        return [one["kind"] for one in await self.of(kinds, name)]

    async def progress(self, name, activity, detail):
        async def reported():
            progress = await self.installation.broker.journal.progress(name)
            return progress and progress.activity == activity and detail in progress.detail

        await eventually(reported, what=f"{activity}: {detail}")
