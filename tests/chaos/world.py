"""An installation of real processes: NATS, MinIO, two of each service, and a Hub. Whatever dies is started again."""

import asyncio
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from modelyard import Client, ModelyardError
from modelyard.artifacts.s3 import S3Access
from modelyard.artifacts.store import Store
from modelyard.broker.connection import BrokerError, connect
from modelyard.domain.submissions.state import SERVICES
from modelyard.runtimes.local.runtime import stop_every_engine
from modelyard.settings import Settings
from tests.chaos.proxy import Proxy
from tests.support.buckets import Buckets
from tests.support.hub import FakeHub
from tests.support.ports import held_port
from tests.support.scripted_engine import Orders
from tests.support.servers import minio_server, nats_cluster
from tests.support.small_disk import SmallDisk
from tests.support.stack import REPOSITORY
from tests.support.waiting import eventually

LEASE = 4
_KEY = "chaos"
_QUICK = {
    "LEASE": LEASE,
    "RETRY_DELAY": 0.5,
    "RECONCILE_INTERVAL": 1,
    "SWEEP_INTERVAL": 3,
    "DEACTIVATION_GRACE": 1,
    # Nothing is kept, so that reuse and deletion race as often as they can.
    "ARTIFACT_RETENTION": 0,
    "STRESS_REQUESTS": 2,
    "PROFILE_SECONDS": 0,
    "SCORE_SECONDS": 0,
    # Room for about ten replicas, and little patience with idle ones, so that engines sleep and wake all the time.
    "ENGINE_MEMORY": "24GiB",
    "EVICT_AFTER": 1,
    "IDLE_TIMEOUT": 5,
    "ADMIN_KEY": _KEY,
    "TOKEN_KEY": "k" * 32,
    "LOG_FORMAT": "json",
}
_OWN_DISK = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8m scratch "$0" && exec "$@"']


class Worker:
    def __init__(self, service, command, environment, log):
        self.service, self._command, self.environment, self._log = service, command, environment, log
        self.start()

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(self._command, env=self.environment, stdout=log, stderr=log, cwd=REPOSITORY)


class World:
    def __init__(self, folder, servers, minio, hub, disk, variables):
        self.folder, self.servers, self.minio, self.hub = folder, servers, minio, hub
        self.disk, self.home = disk, disk.seen_from_outside
        self.traps, self.scratch = folder / "traps", folder / "scratch"
        for made in (self.traps, self.scratch):
            made.mkdir()
        self.orders = Orders(folder / "orders")
        self.store_proxy, self.hub_proxy = Proxy(minio.settings["s3_endpoint"]), Proxy(hub.url)
        urls = ",".join(server.settings["nats_url"] for server in servers)
        self.settings = Settings(nats_url=urls, nats_replicas=len(servers), **minio.settings)
        own = {"NATS_URL": urls, "NATS_REPLICAS": len(servers), "S3_ENDPOINT": self.store_proxy.url}
        own |= {"HOME": folder / "home", "SCRATCH_DIR": self.scratch, "VLLM_COMMAND": self.orders.command}
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("MODELYARD_")}
        self._environment |= minio.variables | {f"MODELYARD_{k}": str(v) for k, v in (_QUICK | own | variables).items()}
        self._environment |= {
            "HF_ENDPOINT": self.hub_proxy.url,
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HOME": str(folder / "hf"),
        }
        self._environment |= {"AWS_EC2_METADATA_DISABLED": "true", "MODELYARD_CONFIG": os.devnull}
        self.has_own_disks = disk.exists
        self.workers, self.clients, self.own_exits = [], [], Counter()

    def start_workers(self, counts, without):
        for service in SERVICES:
            for number in range(counts.get(service, 0)):
                port = held_port()
                command = [sys.executable, "-m", "tests.chaos.worker", service, self.traps, *without]
                if service == "uploader" and self.has_own_disks:
                    command = [*_OWN_DISK, self.scratch, *command]
                if service == "gateway":
                    self.clients.append(Client(f"http://127.0.0.1:{port}", _KEY, timeout=2 * LEASE))
                environment = self._environment | {"MODELYARD_PORT": str(port)}
                self.workers.append(
                    Worker(service, [*self.disk.enter, *command], environment, self.folder / f"{service}-{number}.log")
                )

    async def engine_of(self, name):
        with suppress(BrokerError):
            endpoints = await Buckets(self.broker).endpoints.get(name)
            return endpoints and endpoints.engine_id
        return None

    def scratch_of(self, worker):
        return Path(f"/proc/{worker.process.pid}/root{self.scratch}") if self.has_own_disks else self.scratch

    async def supervise(self):
        while True:
            for worker in self.workers:
                if (status := worker.process.poll()) is not None:
                    self.own_exits[worker.service] += status != -signal.SIGKILL
                    worker.start()
            await asyncio.sleep(0.2)

    async def is_ready(self):
        with suppress(ModelyardError):
            found = await asyncio.to_thread(self.clients[0].workers)
            return {worker.process.pid for worker in self.workers} <= {
                one["pid"] for one in found if not one["problem"]
            }
        return False

    def stop(self):
        for worker in self.workers:
            worker.process.kill()
            worker.process.wait()
        stop_every_engine(self.home)


@asynccontextmanager
async def open_world(folder, nats=None, nodes=1, counts=None, without=(), **variables):
    async with AsyncExitStack() as held:
        servers = [held.enter_context(server) for server in nats_cluster(folder, nodes, nats)]
        minio, hub = held.enter_context(minio_server(folder)), held.enter_context(FakeHub())
        world = World(folder, servers, minio, hub, held.enter_context(SmallDisk(folder / "home")), variables)
        for proxy in (world.store_proxy, world.hub_proxy):
            await proxy.set(None)
            held.push_async_callback(proxy.set, "away")
        world.broker = await held.enter_async_context(connect(world.settings))
        # Not through the proxy: it is for seeing what is really there.
        world.store = Store(S3Access.of(world.settings), world.broker.installation)
        await asyncio.to_thread(world.store.probe, write=True)
        held.callback(world.stop)
        world.start_workers(counts or dict.fromkeys(SERVICES, 2), without)
        held.callback(asyncio.create_task(world.supervise()).cancel)
        await eventually(world.is_ready, timeout=180, what=f"the services; see {folder}")
        yield world
