"""Interprets the status of pods and workloads, and decides who caused a failure. Pure.

KServe's own status misses image pulls, scheduling and memory, so both runtimes are judged by their pods.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from modelyard.artifacts.fetch import OPERATORS_FAULT, TRANSIENT_FAULT
from modelyard.errors import ModelyardError, OperatorError, SubmissionError, TransientError
from modelyard.runtimes.crash_output import model_crash_error, with_output
from modelyard.runtimes.kubernetes.kinds import OWN_IMAGE_ANNOTATION, Object, dig, is_leaving
from modelyard.runtimes.kubernetes.manifests import KSERVE_CONTAINER
from modelyard.runtimes.kubernetes.old_gpus import old_node_error
from modelyard.runtimes.kubernetes.pod import COMPILE_CACHE, ENGINE, FETCH, FETCH_ADAPTERS

_ENGINES = (ENGINE, KSERVE_CONTAINER)
_BAD_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_BAD_POD = ("CreateContainerConfigError", "CreateContainerError")
_NEVER_RAN = ("StartError", "ContainerCannotRun")
_STORE_REFUSED = re.compile(
    # vLLM lists an artifact and copies its small files with boto3.
    r"\b(botocore|boto3|s3transfer)\.(exceptions|errorfactory)\.\w+"
    r"|NoCredentialsError|EndpointConnectionError|ConnectTimeoutError|InvalidAccessKeyId|SignatureDoesNotMatch|AccessDenied"
    # The weights go through the streamer's own client, which reports every failure in one of these forms.
    r"|Could not \w+ .{0,30}libstreamer|runai_list_files failed|runai_response timed out|Streamer failed to read header"
)
_VOLUME_REFUSED = re.compile(
    r"Error: .*(No space left on device|Disk quota exceeded"
    rf"|(Permission denied|Read-only file system): '{COMPILE_CACHE})"
)
_POD_HINT = "Check MODELYARD_ENGINE_SECRET, MODELYARD_ENGINE_POD and the namespace's policies."
STORE_HINT = (
    "Check that pods can reach the store, that MODELYARD_ENGINE_SECRET or their role has the rights of"
    " infra/s3/engines-policy.json, and that their volumes have space."
)


class Termination(NamedTuple):
    """The last time that one of a pod's containers ended, if it has not recovered since."""

    pod: str
    container: str
    is_init: bool
    is_previous: bool
    """The kubelet has moved on, so the output is that of the previous container."""
    times: int
    at: float
    status: int
    reason: str
    message: str
    own_image: bool


def living(pods: list[Object]) -> list[Object]:
    """The pods that are not evicted or deleted. Those are replaced, and their end is not the model's fault."""
    return [pod for pod in pods if not is_leaving(pod) and dig(pod, "status", "phase") not in ("Failed", "Succeeded")]


def is_ready(pod: Object) -> bool:
    """An engine has its adapters' files already, so it goes on serving while their fetcher restarts."""
    if condition(pod, "Ready").get("status") == "True":
        return True
    unready = [one for one in dig(pod, "status", "containerStatuses") or [] if not one.get("ready")]
    return (
        [one["name"] for one in unready] == [FETCH_ADAPTERS]
        and engine_container(pod) is not None
        and any(dig(unready[0], state, "terminated") for state in ("state", "lastState"))
    )


def engine_container(pod: Object) -> Object | None:
    """None until the engine's program has been started."""
    statuses = (one for one in dig(pod, "status", "containerStatuses") or [] if one["name"] in _ENGINES)
    return next((one for one in statuses if not dig(one, "state", "waiting") or one.get("restartCount")), None)


def endings(pod: Object) -> Iterator[Termination]:
    for is_init, status in _containers(pod):
        now, before = dig(status, "state", "terminated"), dig(status, "lastState", "terminated")
        ended = now or before
        # `Unknown` is what a container gets when its node was restarted under it.
        if (
            not ended
            or status.get("ready")
            or "Unknown" in ended.get("reason", "")
            or (is_init and not ended["exitCode"])
        ):
            continue
        yield Termination(
            pod=pod["metadata"]["name"],
            container=status["name"],
            is_init=is_init,
            is_previous=not now,
            # The count rises when the next container starts.
            times=status.get("restartCount", 0) + (not dig(status, "state", "running")),
            at=datetime.fromisoformat(ended.get("finishedAt") or pod["metadata"]["creationTimestamp"]).timestamp(),
            status=ended["exitCode"],
            reason=ended.get("reason", ""),
            message=ended.get("message", ""),
            own_image=_has_own_image(pod, status),
        )


def is_crash(ending: Termination) -> bool:
    """Whether it counts against the engine's users."""
    return ending.container != FETCH_ADAPTERS


def cause_of(ending: Termination, output: str) -> ModelyardError:
    who = "The engine" if ending.container in _ENGINES else f"The container {ending.container}"
    how = "ran out of main memory" if ending.reason == "OOMKilled" else f"exited with status {ending.status}"
    message = with_output(f"{who} in pod {ending.pod} {how}", output)
    if old_node := old_node_error(message, f"{ending.message}\n{output}"):
        return old_node
    if ending.reason in _NEVER_RAN or ending.status == 127 or "exec format error" in output:
        return _bad_image(ending.own_image, message)
    if ending.container == FETCH_ADAPTERS:
        hint = "Check that MODELYARD_FETCH_IMAGE is the slim image of this release, and MODELYARD_ENGINE_POD."
        return OperatorError("adapter_fetcher_down", message, hint)
    if (ending.container == FETCH and ending.status == OPERATORS_FAULT) or _STORE_REFUSED.search(output):
        return OperatorError("engine_store_failed", message, STORE_HINT)
    if _VOLUME_REFUSED.search(output):
        hint = f"Check that the pod's volumes have space, and that its user may write to the one at {COMPILE_CACHE}."
        return OperatorError("engine_store_failed", message, hint)
    if ending.container == FETCH and ending.status == TRANSIENT_FAULT:
        return TransientError("store_busy", message, "If this continues, check the store's log.")
    if ending.is_init:
        return SubmissionError("init_failed", message, "The output says what the init container could not do.")
    return model_crash_error(message, out_of_memory=ending.reason == "OOMKilled")


def blocker_of(ending: Termination, cause: ModelyardError) -> ModelyardError | None:
    """The kubelet restarts a container at once, so a failure that may be temporary gets that second try."""
    if cause.code not in ("engine_crashed", "engine_killed", "init_failed", "store_busy", "adapter_fetcher_down"):
        return cause
    if ending.times < 2:
        return None
    if cause.code == "engine_crashed":
        return SubmissionError("engine_crash_loop", f"It has crashed {ending.times} times. {cause.message}", cause.hint)
    return cause


def cannot_start(pod: Object) -> ModelyardError | None:
    for _, status in _containers(pod):
        waiting = dig(status, "state", "waiting") or {}
        cause = f"{waiting.get('reason')}: {waiting.get('message', 'no message')}"
        if waiting.get("reason") in _BAD_IMAGE:
            return _bad_image(_has_own_image(pod, status), f"Cannot pull {status.get('image')}. {cause}")
        if waiting.get("reason") in _BAD_POD:
            message = f"Pod {pod['metadata']['name']} cannot start. {cause}"
            return old_node_error(message, cause) or OperatorError("pod_refused", message, _POD_HINT)
    return None


def is_being_created(pod: Object) -> bool:
    """The pod has a node but no container yet. Only its events say what it is waiting for."""
    states = [status.get("state", {}) for _, status in _containers(pod)]
    return bool(states) and all("waiting" in state for state in states) and engine_container(pod) is None


def cannot_mount(warnings: list[Object]) -> ModelyardError | None:
    for event in warnings:
        if event.get("reason") == "FailedMount" and re.search("not found|type check failed", event.get("message", "")):
            return OperatorError("pod_refused", f"An engine's pod cannot start. {event['message']}", _POD_HINT)
    return None


def refused_pods(workload: Object) -> ModelyardError | None:
    """From a Deployment or an InferenceService. Too little quota is `no_room` instead."""
    failure = condition(workload, "ReplicaFailure")
    if failure.get("status") == "True" and "exceeded quota" not in failure.get("message", ""):
        return OperatorError(
            "pod_refused", f"The cluster refuses an engine's pods: {failure.get('message')}", _POD_HINT
        )
    model = dig(workload, "status", "modelStatus") or {}
    if model.get("transitionStatus") == "InvalidSpec":
        cause = dig(model, "lastFailureInfo", "message") or "it gives no reason"
        return OperatorError("cluster_refused", f"KServe finds the InferenceService invalid: {cause}", _POD_HINT)
    return None


def no_room(pods: list[Object], deployments: list[Object]) -> str | None:
    for pod in pods:
        if (scheduled := condition(pod, "PodScheduled")).get("status") == "False":
            return f"Waiting for a node: {scheduled.get('message') or scheduled.get('reason')}"
    for deployment in deployments:
        if quota := re.search("exceeded quota.*", condition(deployment, "ReplicaFailure").get("message", "")):
            return f"Waiting for quota: {quota[0]}"
    return None


def doing(pods: list[Object]) -> str:
    if not pods:
        return "waiting for a pod to be created"
    pod = next((pod for pod in pods if not is_ready(pod)), pods[0])
    # The node controller turns the pod unready; the containers keep the status that the kubelet last sent.
    if not is_ready(pod) and condition(pod, "ContainersReady").get("status") == "True":
        return f"waiting for node {dig(pod, 'spec', 'nodeName')}, which does not answer"
    if (engine := engine_container(pod)) and not is_ready(pod) and engine.get("ready"):
        return "starting the pod's other containers"
    if engine:
        return "starting the engine"
    fetching = any(status["name"] == FETCH and dig(status, "state", "running") for _, status in _containers(pod))
    return "fetching the artifact" if fetching else "pulling the image and creating the pod"


def _bad_image(is_own: bool, message: str) -> ModelyardError:
    if is_own:
        return SubmissionError("bad_image", message, "Resubmit with another engine_image.")
    return OperatorError("bad_image", message, "Check MODELYARD_ENGINE_IMAGE, MODELYARD_FETCH_IMAGE and pull secrets.")


def _has_own_image(pod: Object, status: Object) -> bool:
    return status["name"] in _ENGINES and bool(dig(pod, "metadata", "annotations", OWN_IMAGE_ANNOTATION))


def _containers(pod: Object) -> Iterator[tuple[bool, Object]]:
    for is_init, key in ((True, "initContainerStatuses"), (False, "containerStatuses")):
        for status in dig(pod, "status", key) or []:
            yield is_init, status


def condition(found: Object, name: str) -> Object:
    return next((one for one in dig(found, "status", "conditions") or [] if one["type"] == name), {})
