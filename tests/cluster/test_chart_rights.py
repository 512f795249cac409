"""Who may do what under the chart: its roles as the API server applies them, and its network policies as written."""

import json

import pytest
import yaml

from modelyard.runtimes.kubernetes.pod import ADAPTER_PORT
from modelyard_cli.extras import SERVICES
from tests.support.chart import CHART, install_accounts, render
from tests.support.cluster.kubectl import Helm, Kubectl
from tests.support.samples import manifest_of

OWNS, REMOVES, WATCHES = "create patch list watch delete", "list delete", "list watch"
KILLS_HUNG_PODS = {"/pods": "list watch delete"}
DIAGNOSES = {"/pods": WATCHES, "/pods/log": "get", "/events": "list"}
PLAIN, KEDA, KSERVE = (
    ["apps/deployments", "/services"],
    ["keda.sh/scaledobjects"],
    ["serving.kserve.io/inferenceservices"],
)
BY_KEDA = {"autoscaler": "keda", "prometheusUrl": "http://prometheus:9090"}


def rights(kubeconfig, namespace):
    """All that the API server says this user may do there."""
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": namespace},
    }
    path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
    answer = Kubectl(kubeconfig)("create", f"--raw={path}", "--filename=-", input=json.dumps(review))
    return {
        (f"{group}/{resource}", verb)
        for rule in json.loads(answer.stdout)["status"]["resourceRules"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


@pytest.mark.parametrize(
    ("engines", "created", "watched"),
    [
        ({}, PLAIN, []),
        (BY_KEDA, PLAIN + KEDA, []),
        ({"runtime": "kserve", **BY_KEDA}, KSERVE, PLAIN),
    ],
)
def test_each_account_has_exactly_its_rights_and_only_among_the_engines(
    control_plane, namespace, engines, created, watched
):
    theirs = control_plane.new_namespace()
    accounts = install_accounts(control_plane, namespace, {"engines": engines | {"namespace": theirs}})
    anyones = rights(control_plane.account_kubeconfig(namespace, "default"), namespace)
    wanted = {
        "deployer": dict.fromkeys(created, OWNS) | dict.fromkeys(watched, WATCHES) | DIAGNOSES | KILLS_HUNG_PODS,
        "reaper": dict.fromkeys(created, REMOVES) | {"/pods": "list"},
    }
    for name in SERVICES:
        own = {(kind, verb) for kind, verbs in wanted.get(name, {}).items() for verb in verbs.split()}
        assert rights(accounts[name], theirs) - anyones == own, name
        assert rights(accounts[name], namespace) == anyones, name


def test_what_is_not_granted_is_refused(control_plane, namespace):
    accounts = {name: Kubectl(path) for name, path in install_accounts(control_plane, namespace).items()}
    create = ("create", "deployment", "engine", "--image=none", "--replicas=0")
    accounts["deployer"](*create)
    for name, *command in [
        ("deployer", "get", "secrets"),
        ("deployer", "get", "pods", "--namespace=default"),
        ("reaper", *create),
        ("gateway", "get", "pods"),
    ]:
        assert "forbidden" in accounts[name](*command, check=False).stderr
    accounts["reaper"]("delete", "deployment", "engine", "--wait=false")


def selects(selector, labels):
    assert all(rule["operator"] == "In" for rule in selector.get("matchExpressions", []))
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(rule["key"]) in rule["values"] for rule in selector.get("matchExpressions", [])
    )


def admits(policies, source, target, port):
    """By Kubernetes' rules for ingress. A pod is (namespace, labels)."""

    def is_source(peer):
        if "namespaceSelector" in peer:
            is_there = selects(peer["namespaceSelector"], {"kubernetes.io/metadata.name": source[0]})
        else:
            is_there = source[0] == target[0]
        return is_there and selects(peer.get("podSelector", {}), source[1])

    own = [p["spec"] for p in policies if p["metadata"]["namespace"] == target[0]]
    own = [spec for spec in own if selects(spec["podSelector"], target[1])]
    return not own or any(
        {"port": port} in rule["ports"] and (not rule.get("from") or any(map(is_source, rule["from"])))
        for spec in own
        for rule in spec.get("ingress", [])
    )


@pytest.mark.parametrize("runtime", ["kubernetes", "kserve"])
def test_the_pod_monitors_reach_every_service_and_engine_once(sandbox, tmp_path, runtime):
    monitors = [
        one["spec"] for one in yaml.safe_load_all((CHART.parents[1] / "monitoring/pod-monitor.yaml").read_text())
    ]

    def scraped(labels, containers, is_elsewhere):
        ports = {port["name"]: port["containerPort"] for one in containers for port in one.get("ports", [])}
        near = (one for one in monitors if not is_elsewhere or one.get("namespaceSelector") == {"any": True})
        endpoints = (end for one in near if selects(one["selector"], labels) for end in one["podMetricsEndpoints"])
        return [ports[end["port"]] for end in endpoints]

    services = [found["spec"]["template"] for found in render(Helm(tmp_path / "none")) if found["kind"] == "Deployment"]
    found = [scraped(pod["metadata"]["labels"], pod["spec"]["containers"], False) for pod in services]
    assert found == [[8751]] * len(SERVICES)
    workload = next(iter(manifest_of(runtime=runtime).values()))["spec"]
    engine = workload.get("predictor") or workload["template"]["metadata"] | workload["template"]["spec"]
    assert [scraped(engine["labels"], engine["containers"], elsewhere) for elsewhere in (False, True)] == [[8000]] * 2


def test_each_port_is_open_only_to_those_who_use_it(sandbox, tmp_path):
    prometheus = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
    values = {"engines": {"namespace": "engines"}, "keda": {"enabled": True}}
    objects = render(
        Helm(tmp_path / "none"), values | {"networkPolicy": {"enginesFrom": [prometheus], "metricsFrom": [prometheus]}}
    )
    policies = [found for found in objects if found["kind"] == "NetworkPolicy"]
    labels = [
        found["spec"]["template"]["metadata"]["labels"] for found in objects if "template" in found.get("spec", {})
    ]
    pods = {own["app.kubernetes.io/component"]: ("default", own) for own in labels}
    pods |= {
        "engine": ("engines", {"app.kubernetes.io/managed-by": "modelyard", "app.kubernetes.io/component": "engine"}),
        "neighbour": ("default", {}),
        "namesake": ("elsewhere", pods["gateway"][1]),
        "keda": ("keda", {}),
        "prometheus": ("monitoring", {}),
    }

    def callers(target, port):
        return {name for name, pod in pods.items() if admits(policies, pod, pods[target], port)}

    assert callers("engine", 8000) == {"gateway", "checker", "evaluator", "deployer", "prometheus"}
    assert callers("nats", 4222) == {*SERVICES, "provision", "nats"}
    assert callers("nats", 6222) == {"nats"}
    assert callers("nats", 8222) == {"keda"}
    assert callers("gateway", 8750) == set(pods)
    assert callers("uploader", 8751) == {"prometheus"}
    assert callers("engine", ADAPTER_PORT) == {"deployer"}
    assert callers("engine", 8002) == set()
