import pytest

from modelyard.errors import OperatorError, SubmissionError, TransientError
from modelyard.runtimes.crash_output import relevant_lines
from modelyard.runtimes.kubernetes import diagnosis
from modelyard.runtimes.kubernetes.kinds import OWN_IMAGE_ANNOTATION
from tests.support.engine_pods import backing_off, container, ended, pod_status


def pod_with(*containers, init=(), own_image=False):
    annotations = {OWN_IMAGE_ANNOTATION: "true"} if own_image else {}
    return {"metadata": {"name": "p", "annotations": annotations}, "status": pod_status(*containers, init=init)}


def verdict(pod):
    judged = (diagnosis.blocker_of(one, diagnosis.cause_of(one, one.message)) for one in diagnosis.endings(pod))
    error = diagnosis.cannot_start(pod) or next(judged, None)
    return error and (type(error), error.code)


PULLING = container(waiting={"reason": "ImagePullBackOff", "message": "not found"})
FETCHER = "fetch-adapters"
TOOLKIT = "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0, please update your driver"
OLD_DRIVER = "RuntimeError: The NVIDIA driver on your system is too old (found version 12040)."
OLD_CARD = "torch.AcceleratorError: CUDA error: no kernel image is available for execution on the device"
TOO_OLD = (OperatorError, "gpu_too_old")
VOLUME_FULL = "OSError: [Errno 28] No space left on device"
VOLUME_CLOSED = "PermissionError: [Errno 13] Permission denied: '/compiled/torch_compile_cache'"
STREAMER_FAILED = "ValueError: Could not receive response from libstreamer due to: File access error"


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        (pod_with(container(waiting={"reason": "ContainerCreating"})), None),
        (pod_with(container(terminated=ended())), None),
        (pod_with(container(restarts=1, last=ended(), running={"startedAt": "now"})), None),
        (pod_with(container(restarts=1, terminated=ended())), (SubmissionError, "engine_crash_loop")),
        (pod_with(backing_off("kserve-container", status=0)), (SubmissionError, "engine_crash_loop")),
        (pod_with(container(ready=True, restarts=5, last=ended(), running={"startedAt": "now"})), None),
        (pod_with(backing_off(status=255, reason="Unknown")), None),
        (pod_with(container(terminated=ended(137, "OOMKilled"))), (SubmissionError, "out_of_memory")),
        (pod_with(container(terminated=ended(output="torch.OutOfMemoryError: x"))), (SubmissionError, "out_of_memory")),
        (pod_with(init=[container("fetch", terminated=ended(0, "Completed"))]), None),
        (pod_with(init=[backing_off("fetch")]), (SubmissionError, "init_failed")),
        (pod_with(init=[backing_off("fetch", status=75)]), (TransientError, "store_busy")),
        (pod_with(init=[container("fetch", terminated=ended(78))]), (OperatorError, "engine_store_failed")),
        (pod_with(backing_off(output="ClientError: (InvalidAccessKeyId)")), (OperatorError, "engine_store_failed")),
        (pod_with(container(terminated=ended(128, "StartError", output=TOOLKIT))), TOO_OLD),
        (pod_with(container(terminated=ended(128, "StartError", output=TOOLKIT)), own_image=True), TOO_OLD),
        (pod_with(container(waiting={"reason": "CreateContainerError", "message": TOOLKIT})), TOO_OLD),
        (pod_with(container(terminated=ended(output=OLD_DRIVER))), TOO_OLD),
        (pod_with(backing_off(output=OLD_CARD)), TOO_OLD),
        (pod_with(backing_off(output=STREAMER_FAILED)), (OperatorError, "engine_store_failed")),
        (pod_with(backing_off(output="botocore.errorfactory.NoSuchBucket: x")), (OperatorError, "engine_store_failed")),
        (pod_with(backing_off(output=VOLUME_FULL)), (OperatorError, "engine_store_failed")),
        (pod_with(backing_off(output=VOLUME_CLOSED)), (OperatorError, "engine_store_failed")),
        (pod_with(PULLING), (OperatorError, "bad_image")),
        (pod_with(PULLING, own_image=True), (SubmissionError, "bad_image")),
        (pod_with(init=[PULLING | {"name": "fetch"}], own_image=True), (OperatorError, "bad_image")),
        (pod_with(container(terminated=ended(128, "StartError"))), (OperatorError, "bad_image")),
        (pod_with(container(waiting={"reason": "CreateContainerConfigError"})), (OperatorError, "pod_refused")),
        (pod_with(container(FETCHER, terminated=ended(137, "OOMKilled"))), None),
        (pod_with(backing_off(FETCHER, status=137, reason="OOMKilled")), (OperatorError, "adapter_fetcher_down")),
        (pod_with(PULLING | {"name": FETCHER}, own_image=True), (OperatorError, "bad_image")),
    ],
)
def test_each_trouble_has_its_code_and_its_owner(pod, expected):
    assert verdict(pod) == expected


@pytest.mark.parametrize(
    ("others", "serves"),
    [
        ([backing_off(FETCHER)], True),
        ([container(FETCHER, restarts=1, last=ended(), running={"startedAt": "now"})], True),
        ([container(FETCHER, running={"startedAt": "now"})], False),
        ([PULLING | {"name": FETCHER}], False),
        ([backing_off(FETCHER), backing_off("proxy")], False),
    ],
)
def test_an_engine_waits_for_the_adapters_fetcher_to_start_but_serves_while_it_restarts(others, serves):
    assert diagnosis.is_ready(pod_with(container(ready=True, running={"startedAt": "now"}), *others)) == serves
    assert not diagnosis.is_ready(pod_with(container(running={"startedAt": "now"}), *others))


def test_only_the_fetchers_crashes_are_not_held_against_the_users():
    endings = diagnosis.endings(pod_with(backing_off(), backing_off(FETCHER)))
    assert [one.container for one in endings if diagnosis.is_crash(one)] == ["engine"]


def test_the_first_real_error_is_kept_when_it_has_scrolled_away():
    output = ["WARNING you may see `OSError: too many files`", "ValueError: the cause", *["  a frame"] * 40, "the end"]
    lines = relevant_lines("\n".join(output)).splitlines()
    assert (lines[0], lines[-1], len(lines)) == ("ValueError: the cause", "the end", 27)


def test_an_evicted_pod_is_not_held_against_the_model():
    evicted = pod_with(container(terminated=ended(137, "OOMKilled")))
    evicted["status"] |= {"phase": "Failed", "reason": "Evicted"}
    assert diagnosis.living([evicted, pod_with()]) == [pod_with()]
