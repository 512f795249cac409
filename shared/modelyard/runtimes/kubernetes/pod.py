"""The template of an engine's pods, which both runtimes use. Pure."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from modelyard.artifacts.cache import files_of
from modelyard.artifacts.fetch import COMPILED
from modelyard.artifacts.s3 import S3Access
from modelyard.artifacts.store import uri_of
from modelyard.domain.engines.sizing import GIB, MIB
from modelyard.errors import OperatorError
from modelyard.runtimes.commands import pod_command
from modelyard.runtimes.compile_cache import cache_variables, model_folder
from modelyard.runtimes.kubernetes import kinds
from modelyard.runtimes.kubernetes.kinds import Object
from modelyard.runtimes.kubernetes.nodes import entries
from modelyard.runtimes.kubernetes.overlay import overlay
from modelyard.runtimes.spec import EngineSpec
from modelyard.settings import Settings

PORT = 8000
ADAPTER_PORT = 8001
ENGINE = "engine"
FETCH = "fetch"
FETCH_ADAPTERS = "fetch-adapters"
COMPILE_CACHE = "/compiled"
_CACHE = "/models"
_ADAPTERS = "/adapters"
# vLLM's image has this user, and lets group 0 write where it has to.
_USER = 2000
# Main memory for each GPU's worker, beside the buffer through which the weights stream.
_WORKER_MEMORY = 6 * GIB
# It has to hold the largest tensor. The streamer's own default is 40 GB.
_STREAM_BUFFER = 8 * GIB
_PROBE_PERIOD = 2
# Before a pod gets SIGTERM, it waits until gateways have stopped sending to it, and then until its chats have ended.
_DRAIN = f"""
import http.client, re, time
time.sleep(5)
while True:
    engine = http.client.HTTPConnection("127.0.0.1", {PORT}, timeout=10)
    engine.request("GET", "/metrics")
    metrics = engine.getresponse().read().decode()
    counts = re.findall(r"(?m)^vllm:num_requests_(?:running|waiting)[{{].*[}}] (.+)", metrics)
    if counts and not any(map(float, counts)):
        break
    time.sleep(0.5)
"""
# Process 1 ignores SIGTERM until it has a handler, so that comes before the slow imports. No copy needs to finish.
_SERVE_ADAPTERS = """
import os, runpy, signal
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
runpy.run_module("modelyard.artifacts.adapter_server", run_name="__main__")
"""
_CONFINED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


class Site(NamedTuple):
    """All that a manifest depends on besides the submission."""

    settings: Settings
    installation: str
    store: S3Access
    namespace: str | None


def metadata(spec: EngineSpec, site: Site) -> Object:
    ours = {"app.kubernetes.io/managed-by": "modelyard", "app.kubernetes.io/component": "engine"}
    return {
        "labels": ours | kinds.labels_of(site.installation, spec.engine_id),
        "annotations": {kinds.ID_ANNOTATION: spec.engine_id},
    }


def needs_fetching(settings: Settings) -> bool:
    """Only vLLM reads from the store itself."""
    return settings.engine_cache is not None or settings.engine == "builtin"


def require_fetch_image(settings: Settings, *, has_adapters: bool = False) -> None:
    if (needs_fetching(settings) or has_adapters) and not settings.fetch_image:
        message = "MODELYARD_FETCH_IMAGE is not set, and a cache volume, the built-in engine or an adapter needs it."
        raise OperatorError("invalid_setting", message, "Set it to Modelyard's slim image.")


def pod_template(spec: EngineSpec, site: Site) -> Object:
    settings = site.settings
    require_fetch_image(settings, has_adapters=bool(spec.adapter_rank))
    node, fetches = entries(settings)[str(spec.node)], needs_fetching(settings)
    volumes = [{"name": "shm", "emptyDir": {"medium": "Memory"}}, {"name": "tmp", "emptyDir": {}}]
    # KServe takes the first container for the model's server.
    containers = [_engine_container(spec, site)]
    if fetches:
        volumes.append({"name": "models", **(settings.engine_cache or {"emptyDir": {}})})
    else:
        # It outlasts a restart of the container. An overlay can make it a volume that outlasts the pod.
        volumes.append({"name": "compiled", "emptyDir": {}})
    if spec.adapter_rank:
        volumes.append({"name": "adapters", "emptyDir": {}})
        containers.append(_adapter_container(site))
    pod = {
        "automountServiceAccountToken": False,
        # A Service called `vllm` would set VLLM_PORT to a URL.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(settings.chat_timeout) + 30,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": 0,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "nodeSelector": node.node_selector or None,
        "tolerations": node.tolerations or None,
        "initContainers": [_fetch_container(spec, site)] if fetches else None,
        "containers": containers,
        "volumes": volumes,
    }
    ours = metadata(spec, site)
    ours["annotations"] |= {"prometheus.io/scrape": "true", "prometheus.io/port": str(PORT)}
    if spec.image:
        ours["annotations"][kinds.OWN_IMAGE_ANNOTATION] = "true"
    # Our labels are applied last, or an overlay could hide a pod from the reaper.
    template: Object = overlay(overlay(overlay({}, {"spec": pod}), settings.engine_pod), {"metadata": ours})
    if not spec.adapter_rank:
        # One overlay serves all pods. Here its changes to that container would be a container without an image.
        template["spec"]["containers"] = [c for c in template["spec"]["containers"] if c.get("name") != FETCH_ADAPTERS]
    return template


def _engine_container(spec: EngineSpec, site: Site) -> Object:
    settings, fetches = site.settings, needs_fetching(site.settings)
    buffer = 0 if fetches else min(max(spec.weight_bytes, GIB), _STREAM_BUFFER)
    model = f"/{model_folder(spec)}" if fetches else uri_of(site.store.bucket, site.installation, spec.artifact)
    command = pod_command(spec, model, PORT, settings.vllm_command)
    # torch asks for the user's name, which an arbitrary uid does not have.
    environment = command.environment | {"HOME": "/tmp", "USER": "engine"}
    mounts: list[Object] = [{"name": "shm", "mountPath": "/dev/shm"}, {"name": "tmp", "mountPath": "/tmp"}]
    if spec.engine == "vllm":
        environment |= cache_variables(COMPILE_CACHE)
        volume = {"name": "models", "subPath": f"{site.installation}/{COMPILED}"} if fetches else {"name": "compiled"}
        mounts.append(volume | {"mountPath": COMPILE_CACHE})
    if spec.adapter_rank:
        mounts.append({"name": "adapters", "mountPath": _ADAPTERS, "readOnly": True})
    health = {"httpGet": {"path": "/health", "port": PORT}, "timeoutSeconds": 5}
    # Twice the deadline: the deployer gives up first, and says why.
    patience = math.ceil(2 * spec.deadline(settings.start_timeout) / _PROBE_PERIOD)
    container = {
        "name": ENGINE,
        "image": spec.image or settings.engine_image,
        "command": [_literal(word) for word in command.arguments],
        "ports": [{"name": "http", "containerPort": PORT, "protocol": "TCP"}],
        "resources": _resources(spec, site, buffer),
        "startupProbe": health | {"periodSeconds": _PROBE_PERIOD, "failureThreshold": patience},
        "readinessProbe": health | {"periodSeconds": _PROBE_PERIOD, "failureThreshold": 3},
        # A pod whose server has stopped answering is killed within 30 s, and gets no time to drain.
        "livenessProbe": health | {"periodSeconds": 5, "failureThreshold": 4, "terminationGracePeriodSeconds": 1},
        "lifecycle": {"preStop": {"exec": {"command": ["python3", "-c", _DRAIN]}}},
        "securityContext": _CONFINED,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if fetches:
        copy = f"{site.installation}/{files_of(spec.artifact)}"
        mounts.append({"name": "models", "subPath": copy, "mountPath": model, "readOnly": True})
        return container | {"env": _variables(environment), "volumeMounts": mounts}
    streaming = {
        "RUNAI_STREAMER_MEMORY_LIMIT": str(buffer),
        "RUNAI_STREAMER_S3_ENDPOINT": site.store.endpoint,
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0" if site.store.addressing == "path" else "1",
    }
    return container | {"env": _variables(environment | streaming) + _store_variables(site), "volumeMounts": mounts}


def _fetch_container(spec: EngineSpec, site: Site) -> Object:
    return _slim_container(FETCH, site) | {
        "command": ["python", "-m", "modelyard.artifacts.fetch", site.installation, str(spec.artifact), _CACHE],
        "resources": {"requests": {"cpu": "500m", "memory": "256Mi"}, "limits": {"memory": "2Gi"}},
        "volumeMounts": [{"name": "models", "mountPath": _CACHE}],
    }


def _adapter_container(site: Site) -> Object:
    """It declares no port: a Service has no use for it, and KServe expects only the model's server to have one."""
    arguments = [site.installation, _ADAPTERS, "0.0.0.0", str(ADAPTER_PORT), f"http://127.0.0.1:{PORT}"]
    return _slim_container(FETCH_ADAPTERS, site) | {
        "command": ["python", "-c", _SERVE_ADAPTERS, *arguments],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}},
        "readinessProbe": {"tcpSocket": {"port": ADAPTER_PORT}, "periodSeconds": _PROBE_PERIOD, "timeoutSeconds": 5},
        "volumeMounts": [{"name": "adapters", "mountPath": _ADAPTERS}],
    }


def _slim_container(name: str, site: Site) -> Object:
    where = {"MODELYARD_S3_BUCKET": site.store.bucket, "MODELYARD_S3_ADDRESSING": site.store.addressing}
    return {
        "name": name,
        "image": site.settings.fetch_image,
        "env": _variables(where) + _store_variables(site),
        "securityContext": _CONFINED | {"readOnlyRootFilesystem": True},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _resources(spec: EngineSpec, site: Site, buffer: int) -> Object:
    node, count = entries(site.settings)[str(spec.node)], len(spec.replicas[0])
    memory = count * (_WORKER_MEMORY + buffer) if node.gpus else spec.memory + buffer
    gpus = {node.resource: str(count)} if node.gpus else {}
    return {
        "requests": {"cpu": f"{math.ceil(1000 * node.cpu * count)}m", "memory": f"{math.ceil(memory / MIB)}Mi", **gpus},
        # No limit on the CPU, which would throttle the loop that feeds the GPU. KServe would add one of its own.
        "limits": {"memory": f"{math.ceil(2 * memory / MIB)}Mi", **gpus}
        | ({"cpu": f"{math.ceil(4000 * node.cpu * count)}m"} if site.settings.runtime == "kserve" else {}),
    }


def _store_variables(site: Site) -> list[Object]:
    """The pod's S3 settings. They never include the services' own keys, which can write."""
    secret = site.settings.engine_secret
    plain = {
        "AWS_ENDPOINT_URL": site.store.endpoint,
        "AWS_DEFAULT_REGION": site.store.region or "us-east-1",
        "AWS_REGION": site.store.region or "us-east-1",
        # Without keys, a pod may take its node's role if the services may.
        "AWS_EC2_METADATA_DISABLED": "false" if site.store.uses_node_role and not secret else "true",
    }
    keys = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY") if secret else ()
    return _variables(plain) + [{"name": k, "valueFrom": {"secretKeyRef": {"name": secret, "key": k}}} for k in keys]


def _variables(values: Mapping[str, str | None]) -> list[Object]:
    return [{"name": name, "value": _literal(value)} for name, value in values.items() if value is not None]


def _literal(text: str) -> str:
    """Kubernetes would put the store's key in place of `$(AWS_SECRET_ACCESS_KEY)`."""
    return text.replace("$", "$$")
