import aiohttp
import pytest
import torch

from tests.engine.checkpoints import Reference, word_model


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """As for the engines' processes."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(usual)


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    return word_model(tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="session")
def reference(words):
    return Reference(words)


@pytest.fixture
async def session():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as opened:
        yield opened
