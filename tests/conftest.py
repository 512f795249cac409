import gc
import os
import uuid
from pathlib import Path

import hypothesis
import pytest

from modelyard.artifacts.s3 import S3Access
from modelyard.artifacts.store import Store
from modelyard.broker.connection import connect
from modelyard.settings import Settings
from tests.support.clock import LeaseClock
from tests.support.ports import release_ports
from tests.support.servers import minio_server, nats_server

pytest_plugins = ["tests.support.installation"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A developer's own stack, keys and cloud account stay out of the tests.
_KEPT = ("MODELYARD_TEST_", "MODELYARD_NATS_SERVER", "MODELYARD_MINIO", "MODELYARD_TOOLS_DIR")
_DROPPED = ("MODELYARD_", "AWS_ACCESS", "AWS_SECRET", "AWS_ENDPOINT", "AWS_PROFILE", "HF_TOKEN")
for _name in [name for name in os.environ if name.startswith(_DROPPED) and not name.startswith(_KEPT)]:
    del os.environ[_name]
os.environ |= {
    "MODELYARD_CONFIG": os.devnull,
    # Measuring takes as long as it is given, so only the tests that are about it give it any time.
    "MODELYARD_PROFILE_SECONDS": "0",
    "MODELYARD_SCORE_SECONDS": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has about one core. More threads than that spin while they wait for each other.
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

# How long services pause before they look again. These are not settings, and no test is about their length.
_PAUSES = {
    "modelyard.inference.draining._ROUTING_DELAY": 0.6,
    "modelyard.runtimes.local.runtime._POLL": 0.1,
    "modelyard.workers.attempt._BUSY_DELAY": 0.2,
    "modelyard.workers.health._PROBE_INTERVAL": 0.2,
    "modelyard_deployer.startup_check._RETRY": 0.1,
}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports torch and transformers, whose millions of objects the garbage collector would scan often."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # A whole stack takes many seconds to start.
        if item.path.parent.name == "e2e":
            item.add_marker(pytest.mark.slow)
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.gpu)
        if _is_slow(item) and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(900))
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    yield
    # The largest group and the long tests go first, so that the short ones can even out the two workers at the end.
    items.sort(key=lambda item: ("fork_server" not in item.fixturenames, not _is_slow(item)))


def _is_slow(item):
    return item.get_closest_marker("slow") is not None


def _group_of(item):
    """One worker runs a whole group, so the processes that the group's tests share start only once."""
    if "shared_stack" in item.fixturenames:
        return "shared-stack"
    if "fork_server" in item.fixturenames:
        return "fork-server"
    return f"{item.path.parent.name}-{item.path.stem}" + ("-slow" if _is_slow(item) else "")


@pytest.fixture(autouse=True)
def _held_ports():
    yield
    release_ports()


@pytest.fixture(scope="session")
def outside_data():
    if not os.environ.get("MODELYARD_TEST_DATA"):
        pytest.skip("MODELYARD_TEST_DATA does not name a folder of outside data")
    return Path(os.environ["MODELYARD_TEST_DATA"])


@pytest.fixture
def nats(tmp_path_factory):
    with nats_server(tmp_path_factory.mktemp("nats")) as server:
        yield server


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """Shared: installations do not meet in a bucket. A test that stops its store starts its own."""
    with minio_server(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def settings(tmp_path, nats, minio, monkeypatch):
    """A fresh installation, with short waits."""
    for name, seconds in _PAUSES.items():
        monkeypatch.setattr(name, seconds)
    return Settings(
        home=tmp_path / "home",
        s3_bucket=f"test-{uuid.uuid4().hex[:12]}",
        lease=3,
        retry_delay=0.05,
        drain_timeout=0,
        **nats.settings,
        **minio.settings,
    )


@pytest.fixture
async def clock():
    """The time by which leases end in this process."""
    async with LeaseClock().injected() as injected:
        yield injected


@pytest.fixture
async def broker(settings, clock):
    async with connect(settings) as connected:
        yield connected


@pytest.fixture
def store(settings, broker):
    store = Store(S3Access.of(settings), broker.installation)
    store.probe(write=True)
    return store
