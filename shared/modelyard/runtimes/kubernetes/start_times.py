"""What a pod's status says about how long it took to start. The kubelet gives whole seconds. Pure."""

from datetime import datetime

from modelyard.runtimes.kubernetes.diagnosis import condition, engine_container
from modelyard.runtimes.kubernetes.kinds import Object, dig
from modelyard.runtimes.kubernetes.pod import FETCH


def fetching_and_total(pod: Object) -> tuple[float | None, float | None]:
    """The total begins when the pod gets its node, and so its GPUs, or when its engine is restarted."""
    engine, ready = engine_container(pod) or {}, condition(pod, "Ready").get("lastTransitionTime")
    if engine.get("restartCount"):
        return None, _between(dig(engine, "state", "running", "startedAt"), ready)
    statuses = dig(pod, "status", "initContainerStatuses") or []
    fetch = next((dig(one, "state", "terminated") for one in statuses if one["name"] == FETCH), None) or {}
    scheduled = condition(pod, "PodScheduled").get("lastTransitionTime")
    return _between(fetch.get("startedAt"), fetch.get("finishedAt")), _between(scheduled, ready)


def _between(start: str | None, end: str | None) -> float | None:
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds() if start and end else None
