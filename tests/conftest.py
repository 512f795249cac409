import os
import uuid
from pathlib import Path

import hypothesis
import pytest

from modelyard.artifacts.s3 import S3Access
from modelyard.artifacts.store import Store
from modelyard.broker.connection import connect
from modelyard.settings import Settings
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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(900))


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
def settings(tmp_path, nats, minio):
    """A fresh installation, with short waits."""
    return Settings(
        home=tmp_path / "home",
        s3_bucket=f"test-{uuid.uuid4().hex[:12]}",
        lease=5,
        retry_delay=0.05,
        drain_timeout=0,
        **nats.settings,
        **minio.settings,
    )


@pytest.fixture
async def broker(settings):
    async with connect(settings) as connected:
        yield connected


@pytest.fixture
def store(settings, broker):
    store = Store(S3Access.of(settings), broker.installation)
    store.probe(write=True)
    return store
