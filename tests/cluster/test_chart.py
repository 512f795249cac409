"""The chart as it renders, and as a real API server takes it."""

import copy

import pytest

from modelyard.broker.streams.topology import CONSUMERS
from modelyard.runtimes.kubernetes.nodes import cluster_hardware
from modelyard.settings import Settings
from modelyard.settings.cluster import ClusterSettings
from modelyard_cli.extras import SERVICES
from tests.support.chart import CHART, IMAGES, RELEASE, one, render
from tests.support.cluster.kubectl import Helm
from tests.support.rendered_pod import RenderedPod

PROMETHEUS = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
TAINT = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "500Gi"}}}
EVERYTHING = {
    "images": IMAGES["images"] | {"pullSecrets": ["registry"]},
    "s3": {"endpoint": "https://s3.example.com", "bucket": "123", "region": "eu", "addressing": "path", "secret": "s3"},
    "nats": {"tls": {"secret": "servers", "clientSecret": "clients"}, "bundled": {"storageClass": "fast"}},
    "engines": {
        "namespace": "default",
        "hardware": [
            {
                "name": "l4",
                "memory": "22GiB",
                "gpus": 4,
                "price_per_hour": 0.8,
                "node_selector": {"a": "1"},
                "tolerations": [TAINT],
            }
        ],
        "image": "example.com/vllm:1",
        "secret": "read-only",
        "cache": {"persistentVolumeClaim": {"claimName": "models"}},
        "pod": {"metadata": {"annotations": {"note": 'costs $$5, "$(HOME)"'}}},
        "autoscaler": "keda",
        "autoscaleMax": 8,
        "autoscaleTarget": 12,
        "prometheusUrl": "http://prometheus.monitoring:9090",
    },
    "settings": {
        "max_parameters": 70_000_000_000,
        "fast_fp8": False,
        "max_restarts": 0,
        "idle_timeout": 1800,
        "local_roots": ["/models"],
    },
    "keda": {"enabled": True},
    "pods": {
        "labels": {"team": "ml"},
        "annotations": {"a": "b"},
        "serviceAccountAnnotations": {"eks.amazonaws.com/role-arn": "reader"},
        "env": [{"name": "EVERYWHERE", "value": "1"}],
        "nodeSelector": {"pool": "system"},
        "priorityClassName": "system-cluster-critical",
    },
    "gateway": {"replicas": 2},
    "uploader": {
        "gpus": 1,
        "drainTimeout": 0,
        "scratch": {"ephemeral": {"volumeClaimTemplate": {"spec": CLAIM}}},
        "serviceAccountAnnotations": {"eks.amazonaws.com/role-arn": "writer"},
        "env": [{"name": "HF_ENDPOINT", "value": "https://hub.example.com"}],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [TAINT],
    },
    "ingress": {"host": "yard.example.com", "className": "nginx", "annotations": {"a": "b"}, "tlsSecret": "web"},
    "networkPolicy": {"gatewayFrom": [PROMETHEUS], "natsFrom": [PROMETHEUS], "enginesFrom": [PROMETHEUS]},
}
OWN_NATS = {
    "adminSecret": "admin",
    "nats": {
        "url": "tls://nats.example.com",
        "secret": "nats",
        "auth": "creds",
        "monitorUrl": "https://nats.example.com:8222/",
        "account": "YARD",
    },
    "engines": {"runtime": "kserve", "autoscaler": "kserve"},
    "keda": {"enabled": True},
    "networkPolicy": {"enabled": False},
}
SMALLEST = {"nats": {"replicas": 1}, "checker": {"replicas": 0}, "pods": {"securityContext": {"runAsUser": None}}}
CHOICES = {"default": {}, "everything": EVERYTHING, "own NATS": OWN_NATS, "smallest": SMALLEST}
SECRETS = {
    "admin": {"admin-key": "my_key"},
    "s3": {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key"},
    "nats": {"creds": "CREDS", "token": "TOKEN"},
    "servers": {"ca.crt": "CA", "tls.crt": "SERVER", "tls.key": "SERVER KEY"},
    "clients": {"tls.crt": "CLIENT", "tls.key": "CLIENT KEY"},
}


@pytest.fixture(scope="module")
def offline(sandbox, tmp_path_factory):
    return Helm(tmp_path_factory.mktemp("helm") / "none")


@pytest.fixture(scope="module")
def rendered(offline):
    return {name: render(offline, values) for name, values in CHOICES.items()}


@pytest.fixture
def settings_of(monkeypatch):
    def load(pod):
        with monkeypatch.context() as patch:
            for name, value in pod.variables.items():
                assert not name.startswith("MODELYARD_") or name[10:].lower() in Settings.model_fields
                patch.setenv(name, value)
            return Settings()

    return load


def pod_of(objects, component):
    return RenderedPod(one(objects, "Job" if component == "provision" else "Deployment", component), objects, SECRETS)


def test_it_passes_helms_lint(offline):
    for values in CHOICES.values():
        assert "0 chart(s) failed" in offline("lint", "--strict", CHART, values=IMAGES | values).stdout


@pytest.mark.parametrize("choice", CHOICES)
def test_the_api_server_takes_every_object_and_calls_every_pod_restricted(choice, crds, offline, kubectl, namespace):
    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted")
    objects = render(offline, CHOICES[choice], namespace, release="y" * 40)
    done = kubectl.apply(*objects, dry_run=True)
    assert len(done.stdout.splitlines()) == len(objects)
    assert done.stderr == ""


def test_that_validation_would_notice_a_slip(crds, rendered, control_plane):
    scaler = copy.deepcopy(one(rendered["everything"], "ScaledObject", "uploader"))
    scaler["spec"]["minReplicas"] = 0
    assert "minReplicas" in control_plane.kubectl.apply(scaler, dry_run=True, check=False).stderr


@pytest.mark.parametrize(
    ("assignments", "said"),
    [
        ("upolader.replicas=2", "upolader"),
        ("uploader.replica=2", "'replica'"),
        ("uploader.resources.request.cpu=1", "'request'"),
        ("checker.gpus=1", "'gpus'"),
        ("settings.leese=5", "leese"),
        ("settings.nats_password=x", "nats_password"),
        ("engines.runtime=process", "/engines/runtime"),
        ("engines.hardware[0].name=a", "memory"),
        ("engines.hardware[0].name=a,engines.hardware[0].memory=22Gi", "/engines/hardware/0/memory"),
        ("engines.hardware[0].name=a,engines.hardware[0].memory=1GB,engines.hardware[0].gpu=1", "'gpu'"),
        ("engines.autoscaler=kserve", "needs engines.runtime=kserve"),
        ("engines.autoscaler=keda", "needs engines.prometheusUrl"),
        ("deployer.minReplicas=0", "/deployer/minReplicas"),
        ("reaper.minReplicas=0", "/reaper/minReplicas"),
        ("checker.minReplicas=9", "above checker.maxReplicas"),
        ("nats.replicas=2", "/nats/replicas"),
        ("nats.auth=token", "bundled NATS takes"),
        ("nats.tls.clientSecret=a", "needs nats.tls.secret"),
        ("nats.url=nats://user:secret@host", "put them in nats.secret"),
        ("nats.url=nats://host,keda.enabled=true", "set nats.monitorUrl"),
        ("s3.endpoint=minio:9000", "/s3/endpoint"),
        ("images.slim=", "Set images.slim"),
    ],
)
def test_a_mistake_in_the_values_is_refused_by_name(offline, assignments, said):
    done = offline("template", RELEASE, CHART, "--set", assignments, values=IMAGES, check=False)
    assert done.returncode
    assert said in done.stderr


@pytest.mark.parametrize("choice", CHOICES)
def test_every_pod_loads_its_variables_and_gets_the_same_cluster(choice, rendered, settings_of):
    pods = [pod_of(rendered[choice], name) for name in (*SERVICES, "provision")]
    first, *others = [settings_of(pod).model_dump(include=set(ClusterSettings.model_fields)) for pod in pods]
    assert others == [first] * len(SERVICES)
    assert first["fetch_image"] == IMAGES["images"]["slim"]
    for pod, settings in ((pod, settings_of(pod)) for pod in pods):
        assert pod.container["securityContext"]["readOnlyRootFilesystem"]
        assert str(settings.home) in pod.mounts
        for file in filter(None, (settings.nats_ca, settings.nats_cert, settings.nats_key, settings.nats_creds)):
            assert file.name in pod.mounts[str(file.parent)]


def test_values_arrive_unchanged(rendered, settings_of):
    pod = pod_of(rendered["everything"], "uploader")
    settings, engines = settings_of(pod), EVERYTHING["engines"]
    assert (settings.max_parameters, settings.fast_fp8, settings.max_restarts) == (70_000_000_000, False, 0)
    assert (settings.s3_bucket, settings.drain_timeout, settings.nats_replicas) == ("123", 0, 3)
    assert (settings.engine_pod, settings.engine_cache) == (engines["pod"], engines["cache"])
    assert (settings.hardware[0].memory, settings.hardware[0].tolerations) == (22 * 2**30, [TAINT])
    [node] = cluster_hardware(settings).nodes
    assert (node.attaches_adapters, node.devices[0].price_per_hour) == (True, 0.8)
    assert (settings.autoscaler, settings.autoscale_max, settings.autoscale_target) == ("keda", 8, 12)
    assert str(settings.scratch_dir) in pod.mounts
    assert one(rendered["smallest"], "Deployment", "checker")["spec"]["replicas"] == 0
    assert "runAsUser" not in pod_of(rendered["smallest"], "checker").spec["securityContext"]


def test_a_token_for_your_own_nats(offline, settings_of):
    objects = render(offline, {"nats": {"url": "nats://host", "secret": "nats", "auth": "token"}})
    settings = settings_of(pod_of(objects, "provision"))
    assert (settings.nats_token.get_secret_value(), settings.nats_user) == ("TOKEN", None)
    assert not [found for found in objects if found["metadata"]["name"].endswith("-nats")]


def test_a_services_own_values_go_over_the_shared_ones_and_nowhere_else(rendered):
    objects = rendered["everything"]
    uploader, checker = pod_of(objects, "uploader"), pod_of(objects, "checker")
    assert [pod.spec["nodeSelector"]["pool"] for pod in (uploader, checker)] == ["gpu", "system"]
    assert {"EVERYWHERE", "HF_ENDPOINT"} <= set(uploader.variables)
    assert {"EVERYWHERE", "HF_ENDPOINT"} & set(checker.variables) == {"EVERYWHERE"}
    assert [pod.container["resources"].get("limits") for pod in (uploader, checker)] == [{"nvidia.com/gpu": 1}, None]
    roles = [one(objects, "ServiceAccount", name)["metadata"]["annotations"] for name in ("uploader", "checker")]
    assert [role["eks.amazonaws.com/role-arn"] for role in roles] == ["writer", "reader"]


def test_a_pod_holds_only_the_secrets_that_it_needs(rendered):
    pods = {name: pod_of(rendered["everything"], name) for name in (*SERVICES, "provision")}
    assert [name for name, pod in pods.items() if pod.spec["automountServiceAccountToken"]] == ["deployer", "reaper"]
    assert [name for name, pod in pods.items() if "MODELYARD_ADMIN_KEY" in pod.variables] == ["gateway"]
    assert [name for name, pod in pods.items() if "AWS_SECRET_ACCESS_KEY" in pod.variables] == list(SERVICES)
    for pod in pods.values():
        assert pod.mounts["/etc/modelyard/nats"] == {"ca.crt": "CA", "tls.crt": "CLIENT", "tls.key": "CLIENT KEY"}


def test_probes_and_grace_fit_what_the_service_does(rendered, settings_of):
    for name in SERVICES:
        pod = pod_of(rendered["default"], name)
        settings, ports = settings_of(pod), {port["name"]: port["containerPort"] for port in pod.container["ports"]}
        asked = [ports[pod.container[f"{kind}Probe"]["httpGet"]["port"]] for kind in ("liveness", "readiness")]
        assert asked == [settings.health_port, settings.port if name == "gateway" else settings.health_port]
        # Ten seconds to hand back, and three to close the connection.
        assert pod.spec["terminationGracePeriodSeconds"] > settings.drain_timeout + 10 + 3


def test_keda_watches_every_consumer_and_owns_the_workers_replicas(rendered):
    objects = rendered["everything"]
    scalers = {
        name: one(objects, "ScaledObject", name)["spec"] for name in SERVICES if name not in ("gateway", "arena")
    }
    triggers = [trigger["metadata"] for scaler in scalers.values() for trigger in scaler["triggers"]]
    assert sorted((t["stream"], t["consumer"]) for t in triggers) == sorted((f.stream, f.durable) for f in CONSUMERS)
    assert [name for name, scaler in scalers.items() if scaler["minReplicaCount"] == 0] == ["uploader", "evaluator"]
    for name, scaler in scalers.items():
        workload = one(objects, "Deployment", name)
        assert scaler["scaleTargetRef"]["name"] == workload["metadata"]["name"]
        assert "replicas" not in workload["spec"]
    own = one(rendered["own NATS"], "ScaledObject", "uploader")["spec"]["triggers"][0]["metadata"]
    assert (own["natsServerMonitoringEndpoint"], own["useHttps"]) == ("nats.example.com:8222", "true")
    assert own["account"] == "YARD"


def test_an_upgrade_keeps_the_keys_provisions_again_and_leaves_the_servers_count_alone(helm, kubectl):
    def state():
        secrets = {name: kubectl.get("secret", f"{RELEASE}-{name}")["data"] for name in ("admin", "nats")}
        [job] = [job["metadata"] for job in kubectl.get("jobs") if "deletionTimestamp" not in job["metadata"]]
        return secrets, job["name"]

    assert "port-forward service/yard-gateway" in helm("install", RELEASE, CHART, values=IMAGES).stdout
    secrets, job = state()
    helm("upgrade", RELEASE, CHART, values=IMAGES)
    assert state()[0] == secrets
    assert state()[1] != job
    done = helm("upgrade", RELEASE, CHART, values=IMAGES | {"nats": {"replicas": 1}}, check=False)
    assert "could lose events" in done.stderr


def test_only_those_that_read_hub_tokens_or_judges_keys_get_their_key(rendered, settings_of):
    keys = {name: settings_of(pod_of(rendered["default"], name)).token_key for name in SERVICES}
    assert {name for name, key in keys.items() if key} == {"gateway", "uploader", "evaluator"}
    assert keys["gateway"] == keys["uploader"] == keys["evaluator"]
