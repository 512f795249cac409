import itertools

import pytest

from tests.support.hub import FakeHub
from tests.support.models import tiny_llama
from tests.support.scripted_engine import Orders
from tests.support.stack import Shell


@pytest.fixture(scope="package")
def hub():
    with FakeHub() as hub:
        yield hub


@pytest.fixture(scope="package")
def new_repo(hub, tmp_path_factory):
    """Puts a model with weights of its own on the Hub."""
    seeds = itertools.count(100)

    def add(repo):
        hub.add(repo, tiny_llama(tmp_path_factory.mktemp("model"), seed=next(seeds)))
        return repo

    return add


@pytest.fixture(scope="package")
def orders(tmp_path_factory):
    return Orders(tmp_path_factory.mktemp("orders"))


@pytest.fixture(scope="package")
def scripted(hub, orders):
    """Variables for a stack whose engines start at once and fail on demand, and whose pauses are short."""
    return {
        "HF_ENDPOINT": hub.url,
        "CUDA_VISIBLE_DEVICES": "",
        "MODELYARD_VLLM_COMMAND": orders.command,
        "MODELYARD_ENGINE_MEMORY": "64GiB",
        "MODELYARD_ARTIFACT_RETENTION": "0",
        "MODELYARD_RETRY_DELAY": "0.2",
        "MODELYARD_RECONCILE_INTERVAL": "0.3",
        "MODELYARD_SWEEP_INTERVAL": "2",
        "MODELYARD_DEACTIVATION_GRACE": "0",
        "MODELYARD_UPLOAD_SLOTS": "1",
    }


@pytest.fixture(scope="package")
def shared_stack(scripted, tmp_path_factory):
    """No test may stop or kill its processes, so its lease can be too long for a busy machine to outlast."""
    with Shell(tmp_path_factory.mktemp("home"), **scripted, MODELYARD_LEASE="60") as shell:
        shell.up()
        yield shell


@pytest.fixture
def shell(shared_stack, hub):
    """On the shared stack. Each test also shows that tearing its submissions down leaves nothing."""
    yield shared_stack
    hub.release_weights()
    shared_stack.tear_everything_down()
