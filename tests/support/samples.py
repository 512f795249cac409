"""Events with plausible contents."""

from datetime import UTC, datetime

from modelyard.artifacts.s3 import S3Access
from modelyard.domain.chat.formatter import Formatter
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.model_size import ModelSize
from modelyard.domain.submissions.state import Stored, fold
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.runtimes.kubernetes.manifests import preview
from modelyard.runtimes.kubernetes.pod import Site
from modelyard.settings import Settings

SIZE = ModelSize(
    parameters=134_515_008, weight_bytes=163_000_000, kv_bytes_per_token=23_040, attention_heads=9, kv_heads=3
)
REF = ev.ArtifactRef(address="ab" * 16, generation=1)
ADAPTER = ev.Adapter(
    artifact=ev.ArtifactRef(address="cd" * 16, generation=1),
    uri=f"s3://modelyard/installation/{'cd' * 16}/1/",
    rank=8,
    parameters=2_442_240,
    parameters_per_rank=305_280,
)


def submitted(**fields):
    return ev.Submitted(**{"model_repo": "owner/model"} | fields)


def uploaded(**fields):
    usual = {
        "commit": "c" * 40,
        "artifact": REF,
        "artifact_uri": f"s3://modelyard/installation/{REF}/",
        "reused": False,
        "quantization": "fp8",
        "architecture": "LlamaForCausalLM",
        "kind": "chat",
        "size": SIZE,
        "formatter": Formatter(),
        "generation_params": GenerationParams(),
    }
    return ev.Uploaded(**usual | fields)


def deployed():
    return ev.Deployed(runtime="process", resource_name="m-a", engine="builtin", engine_version="1", gpu_counts={})


def checked():
    return ev.Checked(requests=5, failures=0, percentiles={"50": 1.0}, mean=1.0)


MOMENT = datetime(2026, 3, 10, 0, 22, 3, tzinfo=UTC)


def log_of(*events):
    return [Stored(event.event_name, event.encode(), MOMENT, number) for number, event in enumerate(events, 1)]


def state_of(*events, submission_id="a"):
    return fold(submission_id, log_of(*events))


def serving():
    return [submitted(), uploaded(), deployed(), checked(), ev.Profiled(), ev.Scored()]


HARDWARE = [
    {"name": "H100", "memory": "80GiB", "gpus": 8, "compute_capability": 9.0, "node_selector": {"pool": "h100"}},
    {"name": "L4", "memory": "24GiB", "gpus": 2, "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]},
]


def weighing(gib):
    return SIZE.model_copy(update={"weight_bytes": gib * 2**30, "attention_heads": 8, "kv_heads": 8})


def manifest_of(
    name="a", asked=None, model=None, namespace="engines", installation="installation", store=None, **settings
):
    """The objects for a submission under these settings, by kind."""
    usual = {"runtime": "kubernetes", "hardware": HARDWARE, "engine_secret": "reader", "s3_secret_key": "can-write"}
    store = store or S3Access(
        "bucket", "http://store:9000", access_key="writer", secret_key="can-write", addressing="path"
    )
    site = Site(Settings(**usual | settings), installation, store, namespace)
    return {one["kind"]: one for one in preview(name, submitted(**asked or {}), uploaded(**model or {}), site)}
