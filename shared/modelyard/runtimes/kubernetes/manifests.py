"""Builds the Kubernetes objects that serve an engine spec. Pure."""

import math

from modelyard.domain.engines.engine import Setup
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.ids import resource_name
from modelyard.domain.submissions.submission import Submission
from modelyard.runtimes.kubernetes import kinds
from modelyard.runtimes.kubernetes.kinds import Kind, Object, dig
from modelyard.runtimes.kubernetes.nodes import cluster_hardware
from modelyard.runtimes.kubernetes.overlay import overlay
from modelyard.runtimes.kubernetes.pod import ENGINE, PORT, Site, metadata, pod_template
from modelyard.runtimes.spec import EngineSpec
from modelyard.settings import Settings

KSERVE_CONTAINER = "kserve-container"
# KServe joins name, `-predictor-` and namespace into one DNS label, and does not check that it fits.
KSERVE_NAME_AND_NAMESPACE = 52
# There may be no spare GPU for a new pod until an old one has gone.
_STRATEGY = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
_CHATS_A_REPLICA = 16
_CPU_PERCENT = 80


def object_name(engine_id: str, runtime: str, namespace: str | None) -> str:
    if runtime == "kserve":
        return resource_name(engine_id, KSERVE_NAME_AND_NAMESPACE - len(namespace or ""))
    return resource_name(engine_id)


def manifests(spec: EngineSpec, site: Site) -> dict[Kind, Object]:
    settings = site.settings
    name = object_name(spec.engine_id, settings.runtime, site.namespace)
    template = pod_template(spec, site)
    if settings.runtime == "kserve":
        bodies = {kinds.INFERENCE_SERVICE: _inference_service(spec, site, template)}
    else:
        bodies = _plain_objects(spec, site, template, name)
    head = {"name": name, "namespace": site.namespace} | metadata(spec, site)
    return {
        kind: overlay(
            overlay({}, {"apiVersion": kind.api_version, "kind": kind.name, "metadata": head}),
            overlay(body, replica_fields(kind, len(spec.replicas), settings)),
        )
        for kind, body in bodies.items()
    }


def preview(engine_id: str, asked: Submission, uploaded: Uploaded, site: Site) -> list[Object]:
    """What a deployer with these settings would apply. The `process` runtime is shown as `kubernetes`."""
    hardware = cluster_hardware(site.settings)
    setup = Setup.with_room(asked, uploaded, hardware)
    fit = setup.fit(hardware)
    replicas = [fit.hardware.devices[: fit.need.devices]] * asked.replicas
    return list(manifests(EngineSpec.of(engine_id, setup, fit, replicas), site).values())


def replica_fields(kind: Kind, replicas: int, settings: Settings) -> Object:
    """The part of an object that says how many replicas there are, or between which bounds."""
    most = replicas if settings.autoscaler == "none" else max(replicas, settings.autoscale_max)
    if kind == kinds.INFERENCE_SERVICE:
        return {"spec": {"predictor": {"minReplicas": replicas, "maxReplicas": most}}}
    if kind == kinds.SCALED_OBJECT:
        return {"spec": {"minReplicaCount": replicas, "maxReplicaCount": most}}
    return {"spec": {"replicas": replicas}} if kind == kinds.DEPLOYMENT and settings.autoscaler == "none" else {}


def has_fields(found: object, fields: object) -> bool:
    if isinstance(fields, dict):
        return all(has_fields(dig(found, key), value) for key, value in fields.items())
    return found == fields


def _plain_objects(spec: EngineSpec, site: Site, template: Object, name: str) -> dict[Kind, Object]:
    settings, labels = site.settings, kinds.labels_of(site.installation, spec.engine_id)
    deployment = {
        "selector": {"matchLabels": labels},
        "strategy": _STRATEGY,
        "revisionHistoryLimit": 1,
        "progressDeadlineSeconds": math.ceil(spec.deadline(settings.start_timeout)),
        "template": template,
    }
    service = {"selector": labels, "ports": [{"name": "http", "port": 80, "targetPort": PORT}]}
    bodies: dict[Kind, Object] = {kinds.DEPLOYMENT: {"spec": deployment}, kinds.SERVICE: {"spec": service}}
    if settings.autoscaler == "keda":
        query, target = _load(spec, site)
        asked = {"serverAddress": settings.prometheus_url, "query": query, "threshold": target}
        trigger = {"type": "prometheus", "metricType": "AverageValue", "metadata": asked}
        bodies[kinds.SCALED_OBJECT] = {"spec": {"scaleTargetRef": {"name": name}, "triggers": [trigger]}}
    return bodies


def _inference_service(spec: EngineSpec, site: Site, template: Object) -> Object:
    settings, pod = site.settings, template["spec"]
    containers = [one | {"name": KSERVE_CONTAINER} if one["name"] == ENGINE else one for one in pod["containers"]]
    predictor = template["metadata"] | pod | {"containers": containers, "deploymentStrategy": _STRATEGY}
    if settings.autoscaler == "kserve":
        predictor |= {"scaleMetric": "cpu", "scaleTarget": settings.autoscale_target or _CPU_PERCENT}
    elif settings.autoscaler == "keda":
        query, target = _load(spec, site)
        metric = {"backend": "prometheus", "serverAddress": settings.prometheus_url, "query": query}
        external = {"metric": metric, "target": {"type": "Value", "value": target}}
        predictor["autoScaling"] = {"metrics": [{"type": "External", "external": external}]}
    annotations = {
        "serving.kserve.io/deploymentMode": "Standard",
        "serving.kserve.io/autoscalerClass": "hpa" if settings.autoscaler == "kserve" else settings.autoscaler,
    }
    # An engine asks for no key, so it gets no ingress.
    labels = {"networking.kserve.io/visibility": "cluster-local"}
    return {"metadata": {"annotations": annotations, "labels": labels}, "spec": {"predictor": predictor}}


def _load(spec: EngineSpec, site: Site) -> tuple[str, str]:
    """A query for the sequences in flight, and how many a replica should have. A chat is `best_of` of them."""
    series = f'{{__name__=~"vllm:num_requests_(running|waiting)",model_name="{spec.engine_id}"}}'
    sequences = 1 if spec.kind == "scorer" else spec.best_of
    return f"sum({series})", str(sequences * (site.settings.autoscale_target or _CHATS_A_REPLICA))
