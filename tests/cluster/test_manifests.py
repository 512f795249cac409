import pytest

from tests.support.samples import ADAPTER, manifest_of, weighing

IDS = ["a", "-", "_", "0", "--_--", "9" * 64, "-x" * 32, "a_b", "a-b", "huggingfacetb-smollm2-_48761_v1"]
KEDA = {"autoscaler": "keda", "prometheus_url": "http://prometheus:9090"}
CACHED = {"engine_cache": {"persistentVolumeClaim": {"claimName": "models"}}, "fetch_image": "modelyard:1"}
VARIANTS = [
    {"hardware": []},
    KEDA | {"asked": {"replicas": 64, "engine_args": ["--note", "$(X) é\n"]}, "model": {"size": weighing(400)}},
    CACHED | {"model": {"kind": "scorer"}, "asked": {"engine_image": "my/vllm@sha256:" + "0" * 64}},
    CACHED | {"model": {"adapter": ADAPTER}},
    {"engine": "builtin", "fetch_image": "modelyard:1", "hardware": [{"name": "cpu", "memory": "4GiB", "gpus": 0}]},
]


@pytest.mark.parametrize("runtime", ["kubernetes", "kserve"])
def test_every_manifest_passes_strict_validation_and_the_restricted_policy(crds, kubectl, namespace, runtime):
    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted")
    variants = [*VARIANTS, {"autoscaler": "kserve"}] if runtime == "kserve" else VARIANTS
    for variant in variants:
        objects = [
            one for name in IDS for one in manifest_of(name, namespace=namespace, runtime=runtime, **variant).values()
        ]
        assert len({one["metadata"]["name"] for one in objects}) == len(IDS)
        assert kubectl.apply(*objects, dry_run=True).stderr == ""


def test_kserves_host_names_fit_in_a_long_namespace(crds, control_plane, kubectl):
    namespace = control_plane.new_namespace("n" * 38)
    objects = [manifest_of(name, namespace=namespace, runtime="kserve")["InferenceService"] for name in IDS]
    kubectl.apply(*objects, dry_run=True)
    assert {len(f"{one['metadata']['name']}-predictor-{namespace}") for one in objects} == {63}


@pytest.mark.parametrize("runtime", ["kubernetes", "kserve"])
def test_a_misspelt_field_would_not_pass(crds, kubectl, namespace, runtime):
    objects = manifest_of(namespace=namespace, runtime=runtime, engine_pod={"spec": {"nodeSelecter": {"a": "b"}}})
    assert "nodeSelecter" in kubectl.apply(*objects.values(), dry_run=True, check=False).stderr
