import json
import re

import pytest
import yaml

from modelyard.artifacts.s3 import S3Access
from modelyard.domain.submissions.events import Submitted
from modelyard.errors import OperatorError, SubmissionError
from modelyard.parsing.submissions import validate
from modelyard.runtimes.compile_cache import cache_variables
from modelyard.runtimes.kubernetes.kinds import INSTALLATION_LABEL
from modelyard.runtimes.kubernetes.nodes import cluster_hardware
from modelyard.settings import Settings
from tests.support.samples import ADAPTER, HARDWARE, REF, manifest_of, weighing
from tests.support.stack import REPOSITORY


def pod_of(**options):
    return manifest_of(**options)["Deployment"]["spec"]["template"]["spec"]


def variables_of(container):
    return {one["name"]: one.get("value") for one in container["env"]}


def flag(container, name):
    return container["command"][container["command"].index(name) + 1]


@pytest.mark.parametrize(
    ("gib", "asked", "selector", "gpus"),
    [
        (8, None, None, "1"),
        (30, None, None, "2"),
        (50, None, "h100", "1"),
        (400, None, "h100", "8"),
        (8, "H100", "h100", "1"),
    ],
)
def test_a_replica_gets_the_least_hardware_that_holds_it(gib, asked, selector, gpus):
    pod = pod_of(model={"size": weighing(gib)}, asked={"hardware": asked})
    [engine] = pod["containers"]
    assert pod.get("nodeSelector", {}).get("pool") == selector
    assert ("tolerations" in pod) == (selector is None)
    assert engine["resources"]["limits"]["nvidia.com/gpu"] == flag(engine, "--tensor-parallel-size") == gpus


@pytest.mark.parametrize(
    ("gib", "asked", "code", "cause"),
    [
        (700, None, "model_too_big", "one node, which has 8 x H100"),
        (50, "L4", "model_too_big", "2 x L4"),
        (1, "A100", "unknown_hardware", "'A100'"),
    ],
)
def test_what_no_one_node_holds_is_refused(gib, asked, code, cause):
    with pytest.raises(SubmissionError, match=cause) as refusal:
        manifest_of(model={"size": weighing(gib)}, asked={"hardware": asked})
    assert refusal.value.code == code


def test_a_node_without_gpus_or_without_the_kernels_is_passed_over():
    others = [
        {"name": "cpu", "memory": "8GiB", "gpus": 0},
        {"name": "V100", "memory": "16GiB", "compute_capability": 7},
    ]
    assert "tolerations" in pod_of(hardware=[*others, *HARDWARE])
    [engine] = pod_of(hardware=others)["containers"]
    assert "nvidia.com/gpu" not in engine["resources"]["limits"]


def test_a_gpu_that_is_too_old_comes_last_and_alone_is_the_operators_fault():
    old = {"name": "V100", "memory": "16GiB", "compute_capability": 7}
    assert "tolerations" in pod_of(hardware=[old, *HARDWARE], model={"quantization": "none"})
    with pytest.raises(OperatorError, match=r"7\.5 or higher, and V100 has 7\.0") as fault:
        cluster_hardware(Settings(hardware=[old]))
    assert fault.value.code == "gpu_too_old"
    assert cluster_hardware(Settings(hardware=[old], engine_image="vllm:cuda-12")).nodes[0].name == "V100"


def test_the_deadline_and_the_context_follow_the_model():
    small, large = (manifest_of(model={"size": weighing(gib)})["Deployment"]["spec"] for gib in (1, 400))
    assert 900 < small["progressDeadlineSeconds"] < 1000 < 9000 < large["progressDeadlineSeconds"]
    [engine] = large["template"]["spec"]["containers"]
    assert engine["startupProbe"]["periodSeconds"] * engine["startupProbe"]["failureThreshold"] > 9000
    assert flag(engine, "--max-model-len") == "1088"


@pytest.mark.parametrize("runtime", ["kubernetes", "kserve"])
def test_weights_stream_with_the_readers_keys_and_a_pod_holds_no_other(runtime):
    text = json.dumps(manifest_of(runtime=runtime))
    assert f'"vllm", "serve", "s3://bucket/installation/{REF}/"' in text
    assert '"--load-format", "runai_streamer"' in text
    assert '"secretKeyRef": {"name": "reader", "key": "AWS_SECRET_ACCESS_KEY"}' in text
    assert '"automountServiceAccountToken": false' in text
    assert '"RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING", "value": "0"' in text
    assert not any(secret in text for secret in ("writer", "can-write", "HF_TOKEN"))


@pytest.mark.parametrize(
    ("secret", "for_services", "for_pods"), [(None, "", "false"), (None, "True", "true"), ("reader", "", "true")]
)
def test_a_pod_without_keys_may_use_its_nodes_role_if_the_services_may(monkeypatch, secret, for_services, for_pods):
    with monkeypatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", for_services)
        store = S3Access.of(Settings())
    containers = pod_of(store=store, engine_secret=secret, **FOR_ADAPTERS)["containers"]
    assert [variables_of(one)["AWS_EC2_METADATA_DISABLED"] for one in containers] == [for_pods] * 2


def test_with_a_cache_volume_only_the_init_container_meets_the_store():
    claim = {"persistentVolumeClaim": {"claimName": "models"}}
    pod = pod_of(engine_cache=claim, fetch_image="modelyard:1")
    [fetch], [engine] = pod["initContainers"], pod["containers"]
    assert {"name": "models", **claim} in pod["volumes"]
    copy = {"name": "models", "subPath": f"installation/{REF.address}-1/files", "readOnly": True}
    assert copy | {"mountPath": engine["command"][2]} in engine["volumeMounts"]
    assert ("AWS_" in json.dumps(fetch), "AWS_" in json.dumps(engine)) == (True, False)
    with pytest.raises(OperatorError, match="MODELYARD_FETCH_IMAGE"):
        pod_of(engine_cache=claim)


def compiled_in(pod):
    """The volume and its folder, if every cache of the engine is there."""
    [engine] = pod["containers"]
    caches = [variables_of(engine)[name] for name in cache_variables("")]
    [mount] = (one for one in engine["volumeMounts"] if all(path.startswith(one["mountPath"]) for path in caches))
    assert not mount.get("readOnly")
    return next(one for one in pod["volumes"] if one["name"] == mount["name"]), mount.get("subPath")


def test_fine_tunes_in_a_cache_volume_get_one_path_and_one_compile_cache():
    claim = {"persistentVolumeClaim": {"claimName": "models"}}
    models = ({}, {"artifact": ADAPTER.artifact}, {"size": weighing(2)})
    pods = [pod_of(model=model, engine_cache=claim, fetch_image="modelyard:1") for model in models]
    first, sibling, stranger = (pod["containers"][0]["command"][2] for pod in pods)
    assert first == sibling != stranger
    assert [compiled_in(pod) for pod in pods] == [({"name": "models", **claim}, "installation/compiled")] * 3


def test_a_pod_that_streams_keeps_what_it_compiles_in_the_volume_of_the_manuals_overlay():
    page = (REPOSITORY / "docs/explanation/cold-starts.md").read_text()
    values = yaml.safe_load(re.search("```yaml(.*?)```", page, re.DOTALL)[1])
    kept = {"name": "compiled", "persistentVolumeClaim": {"claimName": "compiled"}}
    assert compiled_in(pod_of(engine_pod=values["engines"]["pod"])) == (kept, None)
    assert compiled_in(pod_of()) == ({"name": "compiled", "emptyDir": {}}, None)


@pytest.mark.parametrize(("gib", "concurrency", "distributed"), [(1, 8, False), (8, 16, False), (400, 32, True)])
def test_the_streamer_reads_larger_weights_more_widely_and_once_for_all_gpus(gib, concurrency, distributed):
    [engine] = pod_of(model={"size": weighing(gib)})["containers"]
    options = json.loads(flag(engine, "--model-loader-extra-config"))
    assert options == {"concurrency": concurrency, "distributed": distributed}


FOR_ADAPTERS = {"model": {"adapter": ADAPTER}, "fetch_image": "modelyard:1"}


@pytest.mark.parametrize("runtime", ["kubernetes", "kserve"])
def test_an_engine_for_adapters_reads_a_volume_that_a_confined_second_container_fills(runtime):
    objects = manifest_of(runtime=runtime, engine_cache={"emptyDir": {}}, **FOR_ADAPTERS)
    workload = next(iter(objects.values()))["spec"]
    pod = workload["predictor"] if runtime == "kserve" else workload["template"]["spec"]
    [engine, fetcher], [init] = pod["containers"], pod["initContainers"]
    assert (flag(engine, "--max-lora-rank"), fetcher["name"]) == ("32", "fetch-adapters")
    [mount] = fetcher["volumeMounts"]
    assert mount | {"readOnly": True} in engine["volumeMounts"]
    assert {"name": mount["name"], "emptyDir": {}} in pod["volumes"]
    assert mount["mountPath"] in fetcher["command"]
    assert all(fetcher[key] == init[key] for key in ("image", "env", "securityContext"))
    assert ("AWS_" in json.dumps(engine), "can-write" in json.dumps(objects), "ports" in fetcher) == (False,) * 3


def test_adapters_are_attached_only_with_the_slim_image():
    for image in (None, "modelyard:1"):
        hardware = cluster_hardware(Settings(hardware=HARDWARE, fetch_image=image))
        assert {one.attaches_adapters for one in (hardware, *hardware.nodes)} == {bool(image)}
    with pytest.raises(OperatorError, match="MODELYARD_FETCH_IMAGE"):
        pod_of(model={"adapter": ADAPTER})


def test_an_overlay_for_the_adapters_container_leaves_other_pods_alone():
    changes = {"spec": {"containers": [{"name": "fetch-adapters", "env": [{"name": "X", "value": "1"}]}]}}
    assert {"name": "X", "value": "1"} in pod_of(engine_pod=changes, **FOR_ADAPTERS)["containers"][1]["env"]
    assert pod_of(engine_pod=changes, fetch_image="modelyard:1") == pod_of()
    assert "adapter" not in json.dumps(pod_of())


def test_an_admins_image_and_flags_stand_and_stay_text():
    asked = {"engine_image": "my/vllm:2", "engine_args": "--max_model_len=4096 --note '$(AWS_SECRET_ACCESS_KEY) x'"}
    [engine] = pod_of(name="-v1", asked=asked)["containers"]
    assert engine["image"] == "my/vllm:2"
    assert engine["command"][3:6] == ["--max_model_len=4096", "--note", "$$(AWS_SECRET_ACCESS_KEY) x"]
    assert "--max-model-len" not in engine["command"]
    assert "--served-model-name=-v1" in engine["command"]


@pytest.mark.parametrize(
    "word", ["--trust-remote-code", "--trust_remote", "--config=a.yaml", "--port=1", "-tp", "--model"]
)
def test_flags_that_would_run_a_repos_code_or_hide_the_engine_are_refused(word):
    with pytest.raises(SubmissionError, match=f"engine_args.*{word.partition('=')[0]}"):
        validate({"model_repo": "a/b", "engine_args": ["--model-impl", "auto", word]})


def test_only_an_admin_overrides():
    with pytest.raises(ValueError, match="only an admin may set engine_image"):
        Submitted(model_repo="a/b", developer_uid="guest", engine_image="x")


def test_an_overlay_merges_by_name_and_cannot_hide_a_pod():
    engine = {
        "name": "engine",
        "env": [{"name": "HOME", "value": "/h"}, {"name": "X", "value": "1"}],
        "livenessProbe": None,
    }
    changes = {
        "metadata": {"labels": {"team": "a", INSTALLATION_LABEL: None}},
        "spec": {"containers": [engine, {"name": "proxy", "image": "p"}], "tolerations": [{"key": "spot"}]},
    }
    template = manifest_of(engine_pod=changes)["Deployment"]["spec"]["template"]
    engine, proxy = template["spec"]["containers"]
    variables = variables_of(engine)
    assert (variables["HOME"], variables["X"], variables["HF_HUB_OFFLINE"]) == ("/h", "1", "1")
    assert ("livenessProbe" in engine, "startupProbe" in engine, proxy["image"]) == (False, True, "p")
    assert [one["key"] for one in template["spec"]["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert {"team": "a", INSTALLATION_LABEL: "installation"}.items() <= template["metadata"]["labels"].items()


def test_an_autoscaler_moves_between_the_submissions_replicas_and_the_operators_bound():
    keda = {"autoscaler": "keda", "prometheus_url": "http://prometheus:9090", "asked": {"replicas": 2}}
    plain = manifest_of(**keda)
    assert "replicas" not in plain["Deployment"]["spec"]
    scaled = plain["ScaledObject"]["spec"]
    assert (scaled["minReplicaCount"], scaled["maxReplicaCount"]) == (2, 4)
    assert scaled["triggers"][0]["metadata"]["threshold"] == str(16 * 8)
    for settings, bounds in (
        (keda, (2, 4)),
        ({"autoscaler": "kserve", "asked": {"replicas": 6}}, (6, 6)),
        ({}, (1, 1)),
    ):
        predictor = manifest_of(runtime="kserve", **settings)["InferenceService"]["spec"]["predictor"]
        assert (predictor["minReplicas"], predictor["maxReplicas"]) == bounds
