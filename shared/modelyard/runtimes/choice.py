"""The runtime that the settings name."""

from modelyard.artifacts.store import Store
from modelyard.runtimes.cluster.runtime import ClusterRuntime
from modelyard.runtimes.process import ProcessRuntime
from modelyard.runtimes.runtime import Runtime
from modelyard.settings import Settings


def open_runtime(settings: Settings, store: Store) -> Runtime:
    return ProcessRuntime(settings, store) if settings.runtime == "process" else ClusterRuntime(settings, store)
