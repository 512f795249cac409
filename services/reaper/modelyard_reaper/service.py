"""The reaper service: let chats end, stop the engine, wait for other stages, remove the rest, publish `torndown`."""

import asyncio
from functools import partial

from nats.aio.msg import Msg

from modelyard.artifacts.s3 import S3Access
from modelyard.artifacts.store import Store
from modelyard.broker.projection.database import Projection
from modelyard.broker.protection import Protector
from modelyard.broker.rpc.sweep import SWEEP_SUBJECT, SweepRequest
from modelyard.domain.submissions.events import TeardownRequested, TornDown
from modelyard.inference.draining import drain
from modelyard.inference.engine_client import EngineClient
from modelyard.runtimes.factory import open_runtime
from modelyard.workers.service import Service
from modelyard.workers.stage import Job, Stage
from modelyard_reaper.buckets import Buckets
from modelyard_reaper.gate import Gatekeeper
from modelyard_reaper.promotion import Promotion
from modelyard_reaper.removal import EARLIER_STAGES, REAPER, Removal
from modelyard_reaper.sweep import Sweep

_SLOTS = 8


async def setup(service: Service) -> None:
    broker, buckets, settings = service.broker, Buckets(service), service.settings
    store = Store(S3Access.of(settings), broker.installation)
    runtime = open_runtime(settings, store)
    service.cleanups.push_async_callback(runtime.close)
    service.health.probes.append(runtime.engines)
    removal = Removal(broker, buckets, runtime, store, settings.artifact_retention)
    projection = Projection(broker.js, settings.home / "projections" / "reaper.sqlite")
    sweep = Sweep(broker, buckets, runtime, removal, projection, settings)

    gatekeeper = Gatekeeper(broker.events, buckets)
    promotion = Promotion(broker.events, buckets, gatekeeper, Protector(broker, projection, settings), settings)
    session = await service.open_http()

    async def let_chats_end(job: Job, engine_id: str) -> None:
        """Gateways already refuse new chats. A pod needs no help, because it waits by itself when it is deleted."""
        requested, endpoints = job.state.get(TeardownRequested), await buckets.endpoints.get(job.submission_id)
        is_routed = endpoints and engine_id == (endpoints.engine_id or job.submission_id)
        if endpoints and is_routed and requested and requested.by == REAPER and runtime.name == "process":
            job.report("stopping", "waiting for its chats to end")
            replicas = [EngineClient(session, url, engine_id) for url in (*endpoints.urls, *endpoints.draining)]
            await asyncio.gather(*(drain(replica, settings.chat_timeout) for replica in replicas))

    async def reap(job: Job) -> TornDown | None:
        await gatekeeper.cancel(job.submission_id)
        removed = await removal.engines(job.state, partial(let_chats_end, job))
        # A worker releases its claim when it sees that the submission has ended. A dead worker's claim expires.
        for stage in EARLIER_STAGES:
            while await buckets.claims.is_held(stage, job.submission_id):
                await asyncio.sleep(0.05)
        removed = list(dict.fromkeys(removed + await removal.everything(job.state)))
        if removed:
            job.log.info(f"Removed {', '.join(removed)}")
        return TornDown(removed=removed) if job.state.get(TeardownRequested) else None

    async def answer(message: Msg) -> None:
        report = await sweep.run(SweepRequest.model_validate_json(message.data))
        await message.respond(report.model_dump_json().encode())

    await service.add_stage(Stage("reap", reap, _SLOTS, gives_up=False))
    await service.add_stage(Stage("promote", promotion.run, _SLOTS, gives_up=False))
    await broker.client.subscribe(SWEEP_SUBJECT, queue="reaper", cb=answer)
    service.every(settings.sweep_interval, sweep.routine)
