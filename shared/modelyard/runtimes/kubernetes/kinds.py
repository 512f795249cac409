"""The kinds of Kubernetes object that the runtimes use, and the labels and annotations that mark Modelyard's."""

from typing import Any, NamedTuple

from modelyard.domain.submissions.ids import resource_name

Object = dict[str, Any]

INSTALLATION_LABEL = "modelyard.dev/installation"
SUBMISSION_LABEL = "modelyard.dev/submission"
# Not every id is a valid label value.
ID_ANNOTATION = "modelyard.dev/submission-id"
OWN_IMAGE_ANNOTATION = "modelyard.dev/own-image"


class Kind(NamedTuple):
    name: str
    plural: str
    group: str = ""
    version: str = "v1"

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}".lstrip("/")

    def path(self, namespace: str) -> str:
        return f"/{'apis' if self.group else 'api'}/{self.api_version}/namespaces/{namespace}/{self.plural}"


POD = Kind("Pod", "pods")
EVENT = Kind("Event", "events")
SERVICE = Kind("Service", "services")
DEPLOYMENT = Kind("Deployment", "deployments", "apps")
INFERENCE_SERVICE = Kind("InferenceService", "inferenceservices", "serving.kserve.io", "v1beta1")
SCALED_OBJECT = Kind("ScaledObject", "scaledobjects", "keda.sh", "v1alpha1")


def owned_kinds(runtime: str, autoscaler: str) -> tuple[Kind, ...]:
    """What the deployer creates; the workload comes first."""
    if runtime == "kserve":
        return (INFERENCE_SERVICE,)
    return (DEPLOYMENT, SERVICE, SCALED_OBJECT) if autoscaler == "keda" else (DEPLOYMENT, SERVICE)


def labels_of(installation: str, engine_id: str) -> dict[str, str]:
    return {INSTALLATION_LABEL: installation, SUBMISSION_LABEL: resource_name(engine_id)}


def selector(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def dig(value: Any, *path: str) -> Any:
    """None where any step is absent, as most of a status may be."""
    for key in path:
        value = (value or {}).get(key)
    return value


def is_leaving(found: Object) -> bool:
    return "deletionTimestamp" in found["metadata"]
