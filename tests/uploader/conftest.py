import shutil

import pytest

from modelyard_uploader.subprocesses.fork_client import ForkServer
from tests.support.hub import FakeHub
from tests.support.models import tiny_llama
from tests.uploader.driver import Driver


@pytest.fixture(scope="session")
def fork_server():
    warm = ForkServer()
    yield warm
    warm.close()


@pytest.fixture(scope="session")
def _llama(tmp_path_factory, fork_server):
    return tiny_llama(tmp_path_factory.mktemp("llama"), shards=3)


@pytest.fixture
def llama(_llama, tmp_path):
    """Three shards, and the test's own to edit."""
    return shutil.copytree(_llama, tmp_path / "llama")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with FakeHub() as fake:
        monkeypatch.setenv("HF_ENDPOINT", fake.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "saved-login"))
        yield fake


@pytest.fixture
def driver(settings, broker, store, hub, fork_server, tmp_path):
    """For a test that starts the uploader itself, with `driver.running(**settings)`."""
    return Driver(settings.model_copy(update={"upload_shards": 2}), broker, store, hub, fork_server, tmp_path)


@pytest.fixture
async def uploader(driver):
    async with driver.running():
        yield driver
