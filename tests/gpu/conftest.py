import os

import aiohttp
import pytest

from modelyard.runtimes.local.devices import local_hardware
from modelyard.settings import Settings
from modelyard.system.nvidia import visible_gpus
from modelyard_uploader.subprocesses.fork_client import ForkServer

ON_CPU = os.environ.get("MODELYARD_TEST_DEVICE") == "cpu"


@pytest.fixture(scope="package", autouse=True)
def hardware():
    """The first GPU, as the deployer finds it. One that is too old is a failure, and not a reason to skip."""
    if not (visible_gpus() or ON_CPU):
        pytest.skip("nvidia-smi lists no GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        if ON_CPU:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        found = local_hardware(Settings(engine="builtin"))
        yield found.model_copy(update={"devices": found.devices[:1]})


@pytest.fixture(scope="package")
def device(hardware):
    return hardware.devices[0]


@pytest.fixture(scope="package")
def children(hardware):
    """As in the uploader, whose children have to start CUDA after a fork."""
    server = ForkServer()
    yield server
    server.close()


@pytest.fixture
async def session():
    async with aiohttp.ClientSession() as opened:
        yield opened
