"""Settings of the `kubernetes` and `kserve` runtimes."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ByteSize, Field, field_validator

from modelyard.domain import vllm_release

VLLM_IMAGE = f"vllm/vllm-openai:v{vllm_release.VERSION}"


class HardwareEntry(BaseModel, extra="forbid", frozen=True):
    """One kind of node. docs/how-to/kubernetes.md describes the fields."""

    name: str = Field(min_length=1, max_length=128)
    memory: ByteSize = Field(gt=0)
    gpus: int = Field(default=1, ge=0, le=16)
    cpu: float = Field(default=2, gt=0)
    resource: str = "nvidia.com/gpu"
    compute_capability: float | None = None
    price_per_hour: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    node_selector: dict[str, str] = {}
    tolerations: list[dict[str, Any]] = []


class ClusterSettings(BaseModel):
    kubeconfig: Path | None = None
    """The path of the kubeconfig file. Unset: `KUBECONFIG`, or else the pod's service account, or else
    `~/.kube/config`."""
    namespace: str | None = None
    """The Kubernetes namespace for engines. Unset: the service's own namespace, or the one in the kubeconfig."""
    hardware: list[HardwareEntry] = []
    """The cluster's [node types](../how-to/kubernetes.md#hardware). Unset: any NVIDIA GPU is used, and is assumed to
    have 22 GiB."""
    engine_image: str = VLLM_IMAGE
    """The image of engine pods."""
    engine_secret: str | None = None
    """The Secret with the engine pods' read-only `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. Unset: they use
    the IAM role of their service account or node."""
    engine_cache: dict[str, Any] | None = None
    """A volume source in which engine pods cache artifacts and [what vLLM compiles](../explanation/cold-starts.md),
    such as `{"persistentVolumeClaim": {"claimName": "models"}}`. Unset: vLLM streams the artifacts from S3, and
    each new pod compiles."""
    fetch_image: str | None = None
    """Modelyard's slim image. It copies artifacts into the `ENGINE_CACHE` volume or, for the `builtin` engine, into the
    pod's own volume. It also brings adapters to running engines. Unset: no adapter can be attached on a cluster."""
    engine_pod: dict[str, Any] = {}
    """An [overlay](../explanation/cluster-engines.md#change-the-pod-template) that is merged into the template of
    engine pods."""
    autoscaler: Literal["none", "kserve", "keda"] = "none"
    """The autoscaler that may add replicas. `keda` scales by requests in progress, and `kserve` uses KServe's own
    autoscaler, which scales by CPU use."""
    autoscale_max: int = Field(default=4, ge=1, le=64)
    """The maximum number of replicas that the autoscaler may run for one engine."""
    autoscale_target: int | None = Field(default=None, ge=1)
    """The load per replica that the autoscaler aims for. Unset: 16 chats for `keda`, 80% of the CPU request for
    `kserve`."""
    prometheus_url: str | None = None
    """The Prometheus from which KEDA reads the engines' metrics."""

    @field_validator("hardware")
    @classmethod
    def _names_differ(cls, entries: list[HardwareEntry]) -> list[HardwareEntry]:
        if len({entry.name for entry in entries}) < len(entries):
            raise ValueError("should give each entry a name of its own")
        return entries
