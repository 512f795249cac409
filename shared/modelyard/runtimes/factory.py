"""The runtime that the settings name."""

from modelyard.artifacts.store import Store
from modelyard.runtimes.kubernetes.runtime import ClusterRuntime
from modelyard.runtimes.local.runtime import ProcessRuntime
from modelyard.runtimes.runtime import Runtime
from modelyard.settings import Settings


def open_runtime(settings: Settings, store: Store) -> Runtime:
    return ProcessRuntime(settings, store) if settings.runtime == "process" else ClusterRuntime(settings, store)
