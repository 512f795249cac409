"""The deployer service: reserve memory, start the engine, wait for a real answer, and then keep the engine running."""

from modelyard.runtimes.factory import open_runtime
from modelyard.workers.service import Service
from modelyard.workers.stage import Stage
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.capacity import Capacity
from modelyard_deployer.launcher import Launcher
from modelyard_deployer.reconcile import Reconciler

# A deployment mostly waits for its engine. The real limit is the ledger, or the cluster.
_SLOTS = 8


async def setup(service: Service) -> None:
    broker, buckets, settings = service.broker, Buckets(service), service.settings
    runtime = open_runtime(settings, service.open_store(write=False))
    service.cleanups.push_async_callback(runtime.close)
    capacity = Capacity(buckets, runtime, settings)
    service.health.probes.append(capacity.detect_hardware)
    launcher = Launcher(broker, buckets, runtime, capacity, await service.open_http(), settings)
    await service.add_stage(Stage("deploy", launcher.deploy, _SLOTS))
    await service.add_stage(Stage("restore", launcher.restore, _SLOTS, gives_up=False))
    service.every(settings.reconcile_interval, Reconciler(broker, buckets, runtime, capacity, settings).run)
