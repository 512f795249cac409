"""Events with plausible contents."""

from datetime import UTC, datetime

from modelyard.domain import events as ev
from modelyard.domain.formatter import Formatter
from modelyard.domain.sizing import ModelSize
from modelyard.domain.state import Stored, fold
from modelyard.domain.submission import GenerationParams

SIZE = ModelSize(
    parameters=134_515_008, weight_bytes=163_000_000, kv_bytes_per_token=23_040, attention_heads=9, kv_heads=3
)
REF = ev.ArtifactRef(address="ab" * 16, generation=1)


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
    return [submitted(), uploaded(), deployed(), checked()]
