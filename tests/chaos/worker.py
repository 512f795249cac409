"""A real service, with traps between its side effects, its events and its acks.

    python -m tests.chaos.worker SERVICE FOLDER [SAFEGUARD]

A file `FOLDER/<service>.<trap>.<KILL or STOP>` makes the next worker that passes there send itself that signal. With
`FOLDER/<submission id>.poisons.<stage>`, that job kills every worker that takes it.
"""

import asyncio
import dataclasses
import functools
import importlib
import inspect
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

_LOOP = {
    "claimed": "modelyard.broker.buckets.claims:Claims.take",
    "before-event": "modelyard.broker.streams.event_log:EventLog.append",
    "after-event": "modelyard.broker.streams.event_log:EventLog.append",
    "before-ack": "modelyard.broker.buckets.claims:HeldClaim.finish",
}
TRAPS = {
    "gateway": {name: _LOOP[name] for name in ("before-event", "after-event")},
    "uploader": _LOOP
    | {
        "joined": "modelyard.broker.buckets.artifacts:ArtifactRegistry.join",
        "upload-opened": "modelyard_uploader.building.uploads:Uploads.begin",
        "shard-stored": "modelyard_uploader.building.uploads:Uploads.complete",
        "manifest-written": "modelyard.artifacts.store:Store.put_manifest",
        "marked-ready": "modelyard.broker.buckets.artifacts:ArtifactRegistry.mark_ready",
    },
    "deployer": _LOOP
    | {
        "joined-engine": "modelyard_deployer.sharing.membership:Membership.join",
        "reserved": "modelyard_deployer.capacity:Capacity.reserve",
        "fetched": "modelyard.artifacts.cache:Cache.fetch",
        "engine-started": "modelyard.runtimes.local.runtime:ProcessRuntime.start",
        "engine-answered": "modelyard_deployer.startup_check:StartupCheck.wait",
        "adapter-loaded": "modelyard.inference.engine_client:EngineClient.load_adapter",
        "sleep-begun": "modelyard_deployer.sleeping.sleeper:Sleeper._show_asleep",
        "stopped-to-sleep": "modelyard.runtimes.local.runtime:ProcessRuntime.stop",
        "woken": "modelyard_deployer.sleeping.sleeper:Sleeper.wake",
        "cost-booked": "modelyard.broker.buckets.costs:Costs._copy",
    },
    "checker": _LOOP,
    "evaluator": {name: _LOOP[name] for name in ("claimed", "before-ack")}
    | dict.fromkeys(("before-event", "after-event"), "modelyard.broker.buckets.evaluations:Evaluations.end")
    | {"block-stored": "modelyard.artifacts.evaluation_store:EvaluationStore.write"},
    "reaper": _LOOP
    | {
        "left-engine": "modelyard.broker.buckets.engines:EngineRegistry.leave",
        "engine-stopped": "modelyard.runtimes.local.runtime:ProcessRuntime.stop",
        "left-artifact": "modelyard.broker.buckets.artifacts:ArtifactRegistry.leave",
        "evicted": "modelyard.runtimes.local.runtime:ProcessRuntime.evict",
        "manifest-removed": "modelyard.artifacts.store:Store.remove",
    },
}


def _forget_users():
    from modelyard.broker.buckets.artifacts import ArtifactEntry
    from modelyard_reaper import plan

    # The registry and the log each say who uses an artifact, and either is enough.
    ArtifactEntry.is_expired = lambda entry, *_: entry.state == "ready"
    for_artifacts = plan._for_artifacts
    plan._for_artifacts = lambda found, retention: for_artifacts(dataclasses.replace(found, states={}), retention)


def _keep_dead_claims():
    from modelyard.broker.buckets.claims import Claims

    take = Claims.take

    async def never_taken_over(claims, stage, submission_id):
        claim = await claims.get(stage, submission_id)
        return 1.0 if claim and claim.holder else await take(claims, stage, submission_id)

    Claims.take = never_taken_over


def _leave_engines():
    from modelyard.runtimes.local.runtime import ProcessRuntime

    # Its folder stays too, since an engine that loses it ends by itself.
    ProcessRuntime._stop = lambda *_: False


def _remove_unknown():
    from modelyard_reaper import sweep

    sweep.SweepRequest = functools.partial(sweep.SweepRequest, remove_unknown=True)


def _never_retry_chats():
    from modelyard.inference import balancer

    balancer._MOST_DELIVERIES = 0


def _serve_the_base():
    from modelyard.broker.buckets.rows import Endpoints

    if sys.argv[1] == "gateway":
        Endpoints.served_name = lambda row, submission_id: row.engine_id or submission_id


SAFEGUARDS = {
    "adapter-names": _serve_the_base,
    "chat-retry": _never_retry_chats,
    "claim-expiry": _keep_dead_claims,
    "engine-stop": _leave_engines,
    "artifact-users": _forget_users,
    "unknown-kept": _remove_unknown,
}
"""Each takes one away, to show that the checks can fail."""


def _set_trap(order, target):
    module, _, path = target.partition(":")
    owner = getattr(importlib.import_module(module), path.split(".")[0])
    call, is_before = getattr(owner, path.split(".")[1]), order.name.endswith("before-event")

    def spring(now):
        for name in ("KILL", "STOP") if now else ():
            # The rename is what one of several workers wins.
            with suppress(FileNotFoundError):
                Path(f"{order}.{name}").rename(f"{order}.{name}.sprung")
                os.kill(os.getpid(), getattr(signal, f"SIG{name}"))

    async def awaited(*arguments, **options):
        spring(is_before)
        result = await call(*arguments, **options)
        spring(not is_before)
        return result

    def called(*arguments, **options):
        result = call(*arguments, **options)
        spring(True)
        return result

    setattr(owner, path.split(".")[1], awaited if inspect.iscoroutinefunction(call) else called)


def _set_poison(folder):
    from modelyard.workers.service import Service

    add_stage = Service.add_stage

    def add_poisoned(service, stage):
        async def run(job):
            name = job.evaluation_id if stage.name == "evaluate" else job.submission_id
            if Path(folder, f"{name}.poisons.{stage.name}").exists():
                # The jobs beside it get under way first.
                await asyncio.sleep(1)
                os.kill(os.getpid(), signal.SIGKILL)
            return await stage.run(job)

        return add_stage(service, dataclasses.replace(stage, run=run))

    Service.add_stage = add_poisoned


def main(service, folder, *without):
    from modelyard_cli.main import main as command

    for name in without:
        SAFEGUARDS[name]()
    for trap, target in TRAPS.get(service, {}).items():
        _set_trap(Path(folder, f"{service}.{trap}"), target)
    _set_poison(folder)
    sys.argv = ["modelyard", "serve", service]
    command()


if __name__ == "__main__":
    main(*sys.argv[1:])
