import pytest

from modelyard.inference.prompter import Prompter


@pytest.fixture(scope="module")
def prompter():
    prompter = Prompter()
    yield prompter
    prompter.close()
