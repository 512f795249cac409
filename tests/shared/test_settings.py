import pytest

from modelyard.errors import OperatorError
from modelyard.settings import load_settings


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.delenv("MODELYARD_CONFIG")
    monkeypatch.setenv("MODELYARD_HOME", str(tmp_path))
    return tmp_path / "config.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_variables_win_over_the_file(config, monkeypatch, encoding):
    config.write_bytes('lease = 7\r\nmax_attempts = 2\r\nengine_memory = "2GiB"\r\n'.encode(encoding))
    monkeypatch.setenv("MODELYARD_LEASE", "9")
    settings = load_settings()
    assert (settings.lease, settings.max_attempts, settings.engine_memory) == (9, 2, 2**31)


@pytest.mark.parametrize(
    ("text", "named"),
    [("leese = 3", "nearest valid one is 'lease'"), ('engine = "vlm"', "choice is 'vllm'"), ("lease 3", "line 1")],
)
def test_a_bad_file_is_refused_by_name(config, text, named):
    config.write_text(text)
    with pytest.raises(OperatorError, match=named):
        load_settings()


def test_a_bad_variable_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("MODELYARD_MAX_ATTEMPTS", "0")
    with pytest.raises(OperatorError, match="max_attempts is '0', but the lowest allowed is 1"):
        load_settings()
