"""The runtime that the settings name."""

from modelyard.artifacts.store import Store
from modelyard.runtimes.process import ProcessRuntime
from modelyard.runtimes.runtime import Runtime
from modelyard.settings import Settings

_RUNTIMES = {"process": ProcessRuntime}


def open_runtime(settings: Settings, store: Store) -> Runtime:
    return _RUNTIMES[settings.runtime](settings, store)
