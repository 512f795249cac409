"""The deployer service: reserve memory, start the engine, wait for a real answer, and then keep the engine running."""

from modelyard.broker.rpc.engines import ENGINE_SUBJECT
from modelyard.runtimes.factory import open_runtime
from modelyard.workers.service import Service
from modelyard.workers.stage import Stage
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.capacity import Capacity
from modelyard_deployer.engine_requests import EngineRequests
from modelyard_deployer.launcher import Launcher
from modelyard_deployer.reconcile import Reconciler
from modelyard_deployer.replica_watch import ReplicaWatch
from modelyard_deployer.routes import Routes
from modelyard_deployer.sharing.adapters import Adapters
from modelyard_deployer.sharing.membership import Membership
from modelyard_deployer.sleeping.sleeper import Sleeper

# A deployment mostly waits for its engine. The real limit is the ledger, or the cluster.
_SLOTS = 8


async def setup(service: Service) -> None:
    broker, buckets, settings = service.broker, Buckets(service), service.settings
    runtime = open_runtime(settings, service.open_store(write=False))
    service.cleanups.push_async_callback(runtime.close)
    capacity = Capacity(buckets, runtime, settings)
    service.health.probes.insert(0, capacity.detect_hardware)
    session = await service.open_http()
    routes, membership = Routes(broker.events, buckets), Membership(broker.events, buckets)
    sleeper = Sleeper(broker.events, buckets, routes, membership, runtime, capacity, session, settings)
    adapters = Adapters(buckets, routes, runtime, session, settings.start_timeout)
    launcher = Launcher(
        broker, buckets, routes, membership, runtime, capacity, sleeper, adapters, session, service.health, settings
    )
    watch = ReplicaWatch(runtime, capacity, session, settings.chat_timeout)
    service.cleanups.push_async_callback(watch.close)
    await service.add_stage(Stage("deploy", launcher.deploy, _SLOTS))
    # A fault that stops new deployments, such as a store that is down, never pauses the care of serving models.
    await service.add_stage(Stage("restore", launcher.restore, _SLOTS, gives_up=False, needs_readiness=False))
    requests = EngineRequests(broker, buckets, runtime, capacity, sleeper)
    await broker.client.subscribe(ENGINE_SUBJECT, queue="deployer", cb=requests.answer)
    reconciler = Reconciler(broker, buckets, routes, membership, runtime, capacity, sleeper, watch, settings)
    service.every(settings.reconcile_interval, reconciler.run, when_ready=False)
    service.every(settings.reconcile_interval, adapters.reconcile, when_ready=False)
